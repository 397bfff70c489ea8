"""Run detection in applications and from the command line.

`detector` has the `Detector` class. `streaming`, `cluster` and `live` run it on many images.
`jobs` writes the results to a folder, and `prepare` rewrites a model to make it faster.
"""
