"""Judge what a port's runtime returned, and say how it differs."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.presets import Preset
from npyolox.ops.grid import anchors_per_level
from npyolox.stages.agreement import agreement, agreement_sums
from npyolox.stages.heads import arrange_heads, box_offsets
from npyolox.validate.compare import faults
from npyolox.validate.compare.photo import ComparedPhoto, without_nms
from npyolox.validate.compare.port import transpositions
from npyolox.validate.compare.report import Cause, Report, StageReport, Verdict, to_causes
from npyolox.validate.compare.residuals import MOST_AGREEING, MOST_NOISE, box_sizes, score_sizes
from npyolox.validate.compare.setups import Setup, Suspect
from npyolox.validate.compare.suspects import input_suspects
from npyolox.validate.compare.tensor_fit import FITTED, fit_tensors
from npyolox.validate.compare.trial import Trial

GROUPS = ("box", "objectness", "class")
# Of these causes, the port's outputs cannot stand in for ours: it is our reading that is off.
UNREADABLE = ("output-layout", "output-shift")

_FLOAT32 = 1e-3  # the largest error of a value, or of 1 if it is smaller
# Mean errors of a level's offsets or logits, which empty cells dominate. TF32 leaves up to 0.1.
_EXACT, _QUIET, _MOST_AGREEING, _MOST_NOISE = 1e-3, 0.015, 0.2, 0.8
_BEST = 60  # anchors of a photo, on which noise is measured as it is on detections
_SURE_LOGIT = 7  # beyond this, a probability's logit says more of rounding than of the network


def check_outputs(trial: Trial, base: Setup, report: Report) -> Setup:
    """Add the stage to the report, and return the setup with what it shows."""
    given = trial.tolerances.get("output")
    allowed = _FLOAT32 if given is None else given

    def load(name: str) -> tuple[ComparedPhoto, list[Array]]:
        theirs = trial.their_outputs(photo := trial.fed_as_theirs(name, base), base)
        assert theirs is not None
        return photo, theirs

    def measure(setup: Setup, name: str) -> dict[str, Any]:
        photo, theirs = load(name)
        ours = photo.our_outputs(setup)
        with np.errstate(invalid="ignore"):
            gaps = [abs(a - b) / np.maximum(abs(a), 1) for a, b in zip(ours, theirs, strict=True)]
        means = _errors(photo, theirs, setup)
        sums = np.array([0.0, 1.0])
        if np.isfinite(means).all() and setup is base:
            plain = trial.photo(name) if photo.input is not None else photo
            mine = photo.given(outputs=theirs).detect(setup)
            sums = agreement_sums(plain.detect(base.guessing(frozenset())), mine)
        return {
            "largest": np.max([gap.max() for gap in gaps]),
            "share": np.mean([(~(gap <= allowed)).mean() for gap in gaps]),
            "means": means,
            "on best": _on_best_anchors(photo, theirs, setup),
            "sums": sums,
            "digest": hashlib.sha256(b"".join(own.tobytes() for own in theirs)).digest(),
            "sketches": (_sketch(ours), _sketch(theirs)),
        }

    def noise_of(measured: dict[str, dict[str, Any]]) -> Verdict:
        mean = np.max([own["means"] for own in measured.values()])
        best = np.concatenate([own["on best"] for own in measured.values()], axis=1)
        (box, score), tails = np.percentile(best, [50, 90], axis=1)
        if not mean <= _MOST_NOISE or not max(box / 2, score) <= MOST_NOISE:
            return "differs"
        if max(box / 2, score) > MOST_AGREEING:
            return "low-precision"
        return "agrees" if mean <= _MOST_AGREEING and max(tails) <= 8 * MOST_AGREEING else "differs"

    measured = trial.map(functools.partial(measure, base), trial.port.outputs)
    worst = float(np.max([own["largest"] for own in measured.values()]))
    share = np.mean([own["share"] for own in measured.values()])
    summary = f"largest error {worst:.3g}, {share:.2%} of values over {allowed:.3g}"
    if not np.isfinite(worst):
        summary = "some values are NaN or infinite"
    report.agreement = agreement(np.sum([own["sums"] for own in measured.values()], axis=0))

    setup, explained, causes, details = base, True, list[Cause](), dict[str, Any]()
    verdict: Verdict = "agrees"
    if not worst <= allowed:
        names = sorted(measured, key=lambda name: -np.fmin(measured[name]["means"], 1e6).mean())
        fitted = [load(name) for name in names[:FITTED]]
        details = _describe(trial, base, measured, fitted[0])
        if stale := _why_stale(measured, fitted[0][1]):
            verdict, causes = "differs", [Cause.of("stale-output", base, stale)]
        else:
            suspects = list(_suspects(*fitted[0], base))
            if any(photo.input is None for photo, _ in fitted):
                suspects += input_suspects(base.recipe, any(own.rotated() for own, _ in fitted))
            residuals = [functools.partial(_mean_errors, *own) for own in fitted]
            setup = fit_tensors(trial, base, suspects, residuals, _EXACT, _QUIET)
            left = (
                trial.map(functools.partial(measure, setup), names) if setup != base else measured
            )
            verdict = noise_of(left)
            explained, mean = verdict != "differs", np.mean([own["means"] for own in left.values()])
            result = f"with that, the mean error of their outputs is {mean:.2g}"
            if causes := to_causes(setup, setup.guess - base.guess, result):
                verdict = "differs"
            elif verdict == "agrees":
                summary += ", as TF32, fp16 or another JPEG decoder leaves"
                verdict = "agrees" if given is None else "differs"

    report.causes += causes
    least = {"outputs": worst} if np.isfinite(worst) and not causes else None
    basis = "their input" if trial.port.inputs else "the photo"
    report.stages.append(
        StageReport(
            "outputs",
            verdict,
            verdict == "agrees",
            basis,
            summary,
            {"outputs": allowed},
            least,
            details,
            explained,
        )
    )
    return setup


def _mean_errors(photo: ComparedPhoto, theirs: list[Array], setup: Setup) -> Array:
    return _errors(photo, theirs, setup).ravel()


def _errors(photo: ComparedPhoto, theirs: list[Array], setup: Setup) -> Array:
    """Return the ``[levels, 3]`` mean errors of each of the `GROUPS`."""
    info, shape = photo.pipeline.info, photo.letterbox(setup).input_shape
    levels, ours = max(len(info.strides), 1), photo.our_outputs(setup)
    if [own.shape for own in ours] != [own.shape for own in theirs]:
        return np.full((levels, 3), np.inf)

    def groups(outputs: list[Array]) -> list[Array]:
        heads = arrange_heads(
            [own.astype(np.float32, copy=False) for own in outputs], shape, info.layout
        )
        _, own, classes = (
            np.concatenate([part[0] for part in parts]) for parts in zip(*heads.views, strict=True)
        )
        if not info.strides:  # its own NMS leaves pixels, scores and labels
            return [heads.views[0].box[0] / 32, own[:, None], classes.argmax(1)[:, None]]
        return [
            box_offsets(heads),
            *(_logits(part, info.layout.activated) for part in (own[:, None], classes)),
        ]

    with np.errstate(all="ignore"):
        gaps = [abs(a - b) for a, b in zip(groups(ours), groups(theirs), strict=True)]
    cuts = np.cumsum(anchors_per_level(shape, info.strides))[:-1]
    means = np.array([[level.mean() for level in np.split(gap, cuts)] for gap in gaps]).T
    return np.asarray(np.nan_to_num(means, nan=np.inf, posinf=np.inf))


def _on_best_anchors(photo: ComparedPhoto, theirs: list[Array], setup: Setup) -> Array:
    """Return ``[2, N]``: the relative box and score residuals of our best anchors."""
    if not all(np.isfinite(own).all() for own in theirs):
        return np.ones((2, 1))
    rules, plain = without_nms(Preset(), 0, "best", "none"), setup.guessing(frozenset())
    outputs = photo.our_outputs(setup), theirs
    ours, other = (photo.given(outputs=own).detect(plain, rules) for own in outputs)
    ours = ours[:_BEST]
    if not np.isin(ours.anchor_index, other.anchor_index).all():  # their objectness is below 0
        return np.ones((2, 1))
    order = other.anchor_index.argsort()
    other = other[order[other.anchor_index.searchsorted(ours.anchor_index, sorter=order)]]
    sizes = box_sizes(ours.xyxy, min(photo.letterbox(plain).scale))
    box = abs(ours.xyxy - other.xyxy).mean(1) / sizes
    return np.array([box, abs(ours.confidence - other.confidence) / score_sizes(ours.confidence)])


def _logits(scores: Array, activated: bool) -> Array:
    """Return logits that stop at `_SURE_LOGIT`. What is no probability counts as far off."""
    if not activated:
        return np.asarray(scores.clip(-2 * _SURE_LOGIT, 2 * _SURE_LOGIT))
    least = np.float32(np.exp(-_SURE_LOGIT))
    held = scores.clip(least, 1 - least)
    return np.asarray(
        np.log(held / (1 - held)) + (scores - scores.clip(0, 1)).clip(-_SURE_LOGIT, _SURE_LOGIT)
    )


def _suspects(photo: ComparedPhoto, theirs: list[Array], base: Setup) -> Iterator[Suspect]:
    """Yield what a converter or a runtime may have done, with numbers from their values."""

    def changing(name: str, does: str, change: Any) -> Suspect:
        return Suspect(name, does, edits={"outputs": faults.each_output(change)})

    yield Suspect(
        "double-sigmoid", "applies one more sigmoid", edits={"outputs": faults.extra_sigmoid}
    )
    if photo.pipeline.info.layout.activated:
        does = "returns logits, where the model has a sigmoid"
        yield Suspect("missing-sigmoid", does, edits={"outputs": faults.sigmoid_cut_off})
    if not all(np.isfinite(own).all() for own in theirs):
        return

    ranges = [(own.min(), own.max(), _step(own)) for own in theirs]

    def quantized(output: Array, index: int) -> Array:
        low, high, step = ranges[index]
        held = output.clip(low, high)
        return np.asarray(low + np.rint((held - low) / step) * step if step else held)

    low, high, step = ranges[0]
    does = f"holds its outputs within {low:.3g}..{high:.3g}" + (
        f", in steps of {step:.3g}" if step else ""
    )
    yield changing("quantized-output", does, quantized)

    for axes in transpositions(theirs[0].ndim):
        if all(own.ndim == len(axes) for own in theirs):
            does = f"has its outputs' axes in the order {list(axes)}"
            yield changing(
                "output-layout",
                does,
                lambda own, _, axes=axes: own.transpose(axes).reshape(own.shape),
            )
    for count in sorted({1, 2, 3, 4, 8, 16, 32, theirs[0].shape[-1]}):
        for step in count, -count:
            does = (
                f"has its outputs {count} value(s) {'late' if step > 0 else 'early'} in the buffer"
            )
            yield changing("output-shift", does, lambda own, _, step=step: np.roll(own, step))
    ours = photo.our_outputs(base)
    lines = [
        np.polyfit(a.ravel()[::7], b.ravel()[::7], 1) for a, b in zip(ours, theirs, strict=True)
    ]
    if all(
        np.corrcoef(a.ravel()[::7], b.ravel()[::7])[0, 1] > 0.99
        for a, b in zip(ours, theirs, strict=True)
    ):
        does = "has outputs of {:.4g} x ours {:+.4g}".format(*lines[0])
        yield changing("output-shift", does, lambda own, index: np.polyval(lines[index], own))


def _step(values: Array) -> float:
    """Return the step of values that are quantised to 8 bits, or 0."""
    distinct = np.unique(values)
    if not 2 < len(distinct) <= 256 or values.size < 4 * len(distinct):
        return 0.0
    span = float(distinct[-1] - distinct[0])
    return span / round(span / float(np.diff(distinct).min()))


def _sketch(outputs: list[Array]) -> Array:
    """Return a few hundred values that tell one photo's outputs from another's."""
    flat = outputs[0].ravel()
    return flat[np.random.default_rng(0).integers(flat.size, size=2000)].astype(np.float16)


def _why_stale(measured: dict[str, dict[str, Any]], worst: list[Array]) -> str | None:
    if all((own == own.flat[0]).all() for own in worst):
        return f"Every one of their output values is {worst[0].flat[0]:g}: nothing was written."
    names = list(measured)
    for index, name in enumerate(names):
        ours, theirs = (own.astype(np.float32) for own in measured[name]["sketches"])
        for other in names[max(index - 3, 0) : index] + names[index + 1 : index + 4] + names[-1:]:
            other_ours = measured[other]["sketches"][0].astype(np.float32)
            same = other != name and measured[other]["digest"] == measured[name]["digest"]
            if abs(theirs - other_ours).mean() < abs(theirs - ours).mean() / 5:
                return f"Their outputs for {name} are those of {other}."
            if same and abs(ours - other_ours).mean() > _EXACT:
                return f"Their outputs for {name} and {other} are the same to the bit."
    return None


def _describe(
    trial: Trial,
    base: Setup,
    measured: dict[str, dict[str, Any]],
    worst: tuple[ComparedPhoto, list[Array]],
) -> dict[str, Any]:
    """Return the mean error by level and group, and what their values show by themselves."""
    means = np.mean([own["means"] for own in measured.values()], axis=0)
    levels = [f"stride {stride}" for stride in trial.pipeline.info.strides] or ["all"]
    errors = {
        level: dict(zip(GROUPS, row.tolist(), strict=True))
        for level, row in zip(levels, means, strict=True)
    }
    findings = [
        f"{level}: mean error " + ", ".join(f"{group} {error:.2g}" for group, error in row.items())
        for level, row in errors.items()
    ]
    photo, theirs = worst
    for index, (ours, own) in enumerate(zip(photo.our_outputs(base), theirs, strict=True)):
        if not np.isfinite(own).all():
            findings.append(
                f"output{index}: {(~np.isfinite(own)).sum()} values are NaN or infinite"
            )
            continue
        low, high = own.min(), own.max()
        cut = (own == low) & (ours < low - 0.1) | (own == high) & (ours > high + 0.1)
        if cut.sum() > 10 and low < high:
            findings.append(
                f"output{index}: clamped to {low:.3g}..{high:.3g}, where ours spans "
                f"{ours.min():.3g}..{ours.max():.3g}"
            )
        with np.errstate(over="ignore"):
            if step := _step(own):
                findings.append(f"output{index}: quantised in steps of {step:.3g}")
            elif np.array_equal(own, own.astype(np.float16)):
                findings.append(f"output{index}: every value is a float16 number")
    return {"errors": errors, "findings": findings}
