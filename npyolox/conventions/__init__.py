"""The conventions in which YOLOX pipelines differ, described as immutable data.

A *recipe* describes the pre-processing, a *layout* describes the arrangement of a model's outputs,
and a *preset* describes the post-processing. The common ones have names, and each can be written as
text, such as ``megvii,channels=rgb``. This folder also handles class names.
"""
