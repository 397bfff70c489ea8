"""This package reads photos of any supported format into upright uint8 RGB arrays.

The rest of npyolox uses only `images`, which calls the other modules: `headers` identifies a file,
`decoding` and `colour_16_bit` decode its pixels, and `exif` reads its orientation.
"""
