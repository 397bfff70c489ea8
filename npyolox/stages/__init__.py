"""The steps before and after the network: photo to input tensor, and outputs to detections.

Nothing in this folder runs a model, so these steps work with any inference runtime.
"""
