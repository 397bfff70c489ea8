"""The conventions in which YOLOX pipelines differ, described as immutable data.

A *recipe* describes the pre-processing, a *layout* describes the arrangement of a model's outputs,
and a *preset* describes the post-processing. Common recipes, layouts and presets have names, and
any of them can be written as text, such as ``megvii,channels=rgb``. This folder also handles class
names.
"""
