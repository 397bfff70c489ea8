"""Editing ONNX graphs. Needs the ``onnx`` extra."""
