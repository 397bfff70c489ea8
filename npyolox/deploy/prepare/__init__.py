"""Turn an exported ONNX model into a prepared model: a faster copy that describes itself.

`steps` has the public function `prepare`, which runs the steps in order. `nms_removal`, `rewrites`
and `sparse` edit the graph, and `verification` checks that an edit leaves the detections unchanged.
`int8` optionally quantises the result. `outcomes` names the steps and how each can end.
"""
