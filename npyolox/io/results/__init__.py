"""Writing detection results to files, and reading them back.

Start at `writers` for the formats that npyolox writes, and at `readers` for reading any of them.
"""
