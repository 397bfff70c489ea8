"""This package finds, reads and writes the files around a detection.

It covers source paths, video, live streams, class names, annotations, tensors and results. Image
files are decoded in `npyolox.photos`.
"""
