"""The command line: a file for each command, which only parses and prints."""
