"""Compare a port, which is another implementation of YOLOX, with the reference.

`comparison` is the entry point. It checks each stage that the port supplies: its input tensor, its
layers, its outputs and its detections. Detections are checked in three steps:

1. `measure` pairs the port's boxes with the reference's, and finds how far each may deviate. That
   tolerance comes from the model itself, which `sensitivity` runs on slightly noisy input.
2. `describe` looks for patterns in the errors, such as "the boxes of stride 32 are too large", and
   `photo_changes` for errors that follow a change of the photos. Any pattern makes the verdict
   ``differs``. Without one, the amount of noise decides between ``agrees`` and ``low-precision``.
3. `explain` replays known faults in the reference. It names one as a cause only if replaying it
   removes a difference that step 2 described, or most of the excess noise.

A *recipe* is a model's pre-processing, a *preset* is a set of post-processing rules, and a *layout*
is the arrangement of a model's outputs. The *noise level* is the size of a port's random errors.
"""
