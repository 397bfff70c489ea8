"""Pictures: boxes on a photo, the decoding grid, timings."""
