"""Judge the tensors that a port fed to its model."""

from __future__ import annotations

import functools

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.recipes import NORMALIZATIONS
from npyolox.validate.compare.photo import ComparedPhoto
from npyolox.validate.compare.report import Report, StageReport, Verdict, to_causes
from npyolox.validate.compare.search import in_order
from npyolox.validate.compare.setups import Setup, Suspect
from npyolox.validate.compare.suspects import input_suspects
from npyolox.validate.compare.tensor_fit import FITTED, fit_tensors
from npyolox.validate.compare.trial import Trial

_PARTS = 8  # a side, so that a fault in the padding alone shows
# All in grey levels.
_ROUNDING = 1.001  # the largest error of another library's resize
_EXACT, _DECODER_MEAN, _DECODER_PART = 0.05, 1.0, 3.0  # mean errors: overall, and in the worst part


def check_input(trial: Trial, base: Setup, report: Report) -> Setup:
    """Add the stage to the report, and return the setup with what it shows."""
    given = trial.tolerances.get("input")
    allowed = _ROUNDING / _levels_per_unit(base) if given is None else given

    def measure(setup: Setup, name: str) -> tuple[float, float, Array]:
        photo = trial.photo(name)
        gaps = _gaps(photo, trial.their_input(photo, base), setup)
        return float(gaps.max()), float((~(gaps <= allowed)).mean()), _by_part(gaps, setup)

    def only_noise(parts: list[Array]) -> bool:
        return all(own.mean() <= _DECODER_MEAN and own.max() <= _DECODER_PART for own in parts)

    measured = trial.map(functools.partial(measure, base), trial.port.inputs)
    largest, shares, parts = (list(column) for column in zip(*measured.values(), strict=True))
    worst = float(np.max(largest))
    summary = f"largest error {worst:.3g}, {np.mean(shares):.2%} of values over {allowed:.3g}"
    if not np.isfinite(worst):
        summary = "some values are NaN or infinite"

    names = sorted(measured, key=lambda name: -np.nan_to_num(measured[name][2], nan=1e6).mean())
    photos = [trial.photo(name) for name in names[:FITTED]]
    tensors = [trial.their_input(photo, base) for photo in photos]
    suspects = input_suspects(base.recipe, any(photo.rotated() for photo in photos))
    setup, agrees, explained = base, worst <= allowed, True
    if not agrees:

        def residual(photo: ComparedPhoto, tensor: Array | None, setup: Setup) -> Array:
            return _by_part(_gaps(photo, tensor, setup), setup)

        residuals = [functools.partial(residual, *own) for own in zip(photos, tensors, strict=True)]
        setup = fit_tensors(trial, base, suspects, residuals, _EXACT, _DECODER_MEAN)
        if setup.guess:
            parts = [own[2] for own in trial.map(functools.partial(measure, setup), names).values()]
        explained = only_noise(parts)
        agrees = explained and not setup.guess and given is None
        result = f"with that, the mean error of their input is {np.mean(parts):.2g} grey levels"
        report.causes += to_causes(setup, setup.guess, result)
        if agrees:
            summary += ", as another JPEG decoder leaves"
    elif len(names) == 1 and not (trial.port.outputs or trial.port.detections):
        report.cannot_tell += _untested(photos[0], tensors[0], base, suspects, allowed)

    least = {"input": worst} if np.isfinite(worst) and not setup.guess else None
    verdict: Verdict = "agrees" if agrees else "differs"
    report.stages.append(
        StageReport(
            "input", verdict, agrees, "the photo", summary, {"input": allowed}, least, {}, explained
        )
    )
    return setup


def _untested(
    photo: ComparedPhoto, tensor: Array | None, base: Setup, suspects: list[Suspect], allowed: float
) -> list[str]:
    usual = {suspect.id: suspect for suspect in reversed(suspects)}
    return [
        suspect.id
        for suspect in in_order(usual.values())
        if _gaps(photo, tensor, base.guessing(frozenset([suspect]))).max() <= allowed
    ]


def _gaps(photo: ComparedPhoto, theirs: Array | None, setup: Setup) -> Array:
    """Return the ``[3, H, W]`` errors."""
    assert theirs is not None
    if (ours := photo.our_input(setup)).shape != theirs.shape:
        return np.full(theirs.shape[1:], np.inf)
    return np.asarray(abs(ours - theirs)[0])


def _by_part(gaps: Array, setup: Setup) -> Array:
    """Return the mean error of each part of the picture, in grey levels."""
    rows, columns = (side // _PARTS for side in gaps.shape[1:])
    parts = gaps[:, : rows * _PARTS, : columns * _PARTS].reshape(3, _PARTS, rows, _PARTS, columns)
    return np.asarray(parts.mean((0, 2, 4)).ravel() * _levels_per_unit(setup))


def _levels_per_unit(setup: Setup) -> float:
    return min(NORMALIZATIONS[setup.recipe.normalization][1])
