"""This package reads photos of any supported format into upright uint8 RGB arrays.

The rest of npyolox uses only the module `images`, which calls the others: `headers` identifies a
file's format, `decoding` and `colour_16_bit` decode the pixels, and `exif` reads the orientation.
"""
