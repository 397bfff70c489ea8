"""Hold another implementation against this one."""
