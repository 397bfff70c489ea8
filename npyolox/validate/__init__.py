"""Check that a model, or a port (another implementation of the YOLOX pipeline), is correct.

- `compare` checks a port's results on photos against npyolox's, and diagnoses the differences.
- `kit` writes test cases that a port in any language can answer, and grades the answers.
- `evaluate` measures the accuracy of detections against ground-truth annotations.
- `grid` plots how a model's outputs are decoded into boxes.
- `matching` pairs two sets of detections, for `compare`, `kit` and `npyolox.testing`.
"""
