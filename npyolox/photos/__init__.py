"""Photos as people have them, read into pixels."""
