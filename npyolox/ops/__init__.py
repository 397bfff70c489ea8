"""The maths, in NumPy alone: no files, no runtime, no conventions. See docs/rules.md."""
