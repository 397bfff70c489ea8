"""Find the first of a port's intermediate tensors that departs from ours."""

from __future__ import annotations

import re

import numpy as np

from npyolox._base.arrays import Array
from npyolox.errors import InputError
from npyolox.validate.compare.port import transpositions
from npyolox.validate.compare.report import Report, StageReport, Verdict
from npyolox.validate.compare.setups import Setup
from npyolox.validate.compare.trial import Trial

# Errors are root mean squares, relative to the layer's own.
_MOST_AGREEING, _MOST_NOISE = 0.01, 0.3
_JUMP = 8  # noise builds up slowly; a layer whose error is this many times all before it departs


def check_layers(trial: Trial, base: Setup, report: Report) -> None:
    """Add the stage to the report."""
    import onnx

    from npyolox.model.graph import make_tensor_runner

    model = trial.pipeline.model
    if not model.file.is_onnx:
        raise InputError(f"{model.file.name}: layers can be compared only in an .onnx model")
    proto = onnx.load_from_string(model.file.data)
    makers = {name: node.op_type for node in proto.graph.node for name in node.output if name}
    spelled = {_as_file(name): name for name in makers}
    tensors: dict[str, dict[str, str]] = {}  # by photo: the graph's name, and theirs
    for photo, layers in trial.port.layers.items():
        for own, given in layers.items():
            if (name := own if own in makers else spelled.get(_as_file(own))) is None:
                where = own if isinstance(given, np.ndarray) else given
                raise InputError(
                    f"{where}: not understood, since it is not input, output0... or detections, "
                    "and the model has no tensor of that name; rename it, or move it away"
                )
            tensors.setdefault(photo, {})[name] = own
    names = [name for name in makers if any(name in own for own in tensors.values())]
    run = make_tensor_runner(model, proto, names)

    errors = dict.fromkeys(names, 0.0)
    for photo, theirs in tensors.items():
        fed = trial.fed_as_theirs(photo, base)
        values = run(fed.our_input(base) if fed.input is None else fed.input)
        for name, ours in zip(names, values, strict=True):
            if name in theirs:
                given = trial.port.layer_of(photo, theirs[name], ours.size)
                errors[name] = max(errors[name], _error(ours, given, name))

    first, before = None, _MOST_AGREEING / _JUMP
    for index, (name, error) in enumerate(errors.items()):
        # The first that is given has the noise of all the layers before it.
        if error > (_JUMP * before if index else 10 * _MOST_AGREEING) or error > _MOST_NOISE:
            first = name
            break
        before = max(before, error)
    worst = max(errors.values())
    verdict: Verdict = (
        "differs" if first else "agrees" if worst <= 2 * _MOST_AGREEING else "low-precision"
    )
    summary = f"{len(names)} layer(s), largest relative error {worst:.2g}"
    if first:
        summary = (
            f"the first to depart is {first} ({makers[first]}), by {errors[first]:.2g} of its size"
        )
    basis = "their input" if trial.port.inputs else "the photo"
    details = {"first": first, "errors": errors}
    report.stages.append(
        StageReport("layers", verdict, verdict == "agrees", basis, summary, {}, None, details)
    )


def _as_file(name: str) -> str:
    """Dumpers put another character for those that a file's name cannot hold."""
    return re.sub(r"[^0-9a-zA-Z]+", "_", name).strip("_")


def _error(ours: Array, theirs: Array, name: str) -> float:
    """Return the relative error, in whichever order of axes fits best: NPUs keep channels last."""
    if ours.size != theirs.size:
        raise InputError(
            f"layer {name}: expected shape {list(ours.shape)}, got {theirs.size} values"
        )
    ours, flat = ours.astype(np.float64), theirs.astype(np.float64).ravel()
    orders = [ours, *(ours.transpose(axes) for axes in transpositions(ours.ndim))]
    gap = min(float(np.linalg.norm(own.ravel() - flat)) for own in orders)
    return gap / (float(np.linalg.norm(ours)) or 1) if np.isfinite(gap) else np.inf
