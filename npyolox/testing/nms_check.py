"""Run the NMS rules on someone else's function, and shrink what breaks them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npyolox import reference
from npyolox._base.arrays import as_floats
from npyolox._base.extras import import_optional
from npyolox.ops.boxes import box_iou
from npyolox.validate.kit.nms_edge_cases import NMS_EDGE_CASES, NmsInput

Nms = Callable[..., Any]
_CLEAR = (0.4501, 0.2001, 0.7001)  # no IoU of small whole boxes equals these


class Departure(NamedTuple):
    """A rule that a function breaks, with a smallest input that shows it."""

    name: str
    rule: str
    example: NmsInput
    problem: str

    def __str__(self) -> str:
        corners, scores, threshold, classes = self.example
        return (
            f"{self.name} ({self.rule}): {self.problem}\n  boxes={corners.tolist()}, "
            f"scores={scores.astype(float).round(4).tolist()}, iou_threshold={threshold}"
            + (f", class_ids={classes.tolist()}" if classes is not None and classes.any() else "")
        )


def check_nms(function: Nms, *, batched: bool = False, examples: int = 200) -> None:
    """Fail with every departure that `nms_departures` finds."""
    if departures := nms_departures(function, batched=batched, examples=examples):
        raise AssertionError("\n".join(map(str, departures)))


def nms_departures(function: Nms, *, batched: bool = False, examples: int = 200) -> list[Departure]:
    """Return the rules of `npyolox.reference.nms` that a function breaks. The search is seeded.

    Args:
        function: Takes ``(boxes, scores, iou_threshold)`` as NumPy arrays and a float, and
            returns the kept indices, best first.
        batched: It takes ``(boxes, scores, class_ids, iou_threshold)`` instead.
        examples: Random inputs for each kind of scene, besides the known edge cases.
    """
    from npyolox.testing.strategies import boxes, nms_inputs

    hypothesis = import_optional("hypothesis", "testing")
    settings = hypothesis.settings(
        max_examples=examples,
        phases=("generate", "shrink"),
        derandomize=True,
        database=None,
        deadline=None,
    )
    classes = 3 if batched else 1
    searches = {
        "greedy": nms_inputs(boxes(1, 8), _CLEAR, ties=False, classes=classes),
        "ties": nms_inputs(boxes(1, 8), _CLEAR, classes=classes),
        "classes": nms_inputs(boxes(1, 8, lowest=-12), _CLEAR, ties=False, classes=classes),
    }

    def problem(given: NmsInput) -> str | None:
        return _problem(function, batched, given)

    found: list[Departure] = []
    greedy = "a box is dropped if and only if a better kept box overlaps it"
    for name, (rule, edge) in {
        "greedy": (greedy, NMS_EDGE_CASES["chain"][1]),
        **NMS_EDGE_CASES,
    }.items():
        if name == "classes" and not batched:
            continue
        example = edge if name != "greedy" and problem(edge) else None
        # A function that fails on plain scenes would fail on every other kind for that reason.
        if example is None and name in searches and not (found and found[0].name == "greedy"):
            with contextlib.suppress(hypothesis.errors.NoSuchExample):
                example = hypothesis.find(searches[name], problem, settings=settings)
        if example is not None:
            example = _fewest_boxes(example, problem)
            found.append(Departure(name, rule, example, problem(example) or "it is not repeatable"))
    return found


def _fewest_boxes(given: NmsInput, problem: Callable[[NmsInput], str | None]) -> NmsInput:
    """Drop each box that the same problem does not need."""

    def kind(case: NmsInput) -> str:
        return (problem(case) or "").partition(":")[0]

    for index in reversed(range(len(given.boxes))):
        rest = np.arange(len(given.boxes)) != index
        classes = None if given.class_ids is None else given.class_ids[rest]
        smaller = NmsInput(given.boxes[rest], given.scores[rest], given.iou_threshold, classes)
        given = smaller if rest.any() and kind(smaller) == kind(given) else given
    return given


def _problem(function: Nms, batched: bool, given: NmsInput) -> str | None:
    """Return the first invariant that the function's answer breaks."""
    corners, scores, threshold, classes = given
    classes = np.zeros(len(scores), np.int64) if classes is None else classes
    originals = [corners, scores, classes] if batched else [corners, scores]
    arrays = [array.copy() for array in originals]
    finite = np.isfinite(corners).all() and np.isfinite(scores).all()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            groups = reference.nms(as_floats("boxes", corners), scores, classes, threshold)
            expected = [group[0] for group in groups]
        except ValueError:
            expected = None
        try:
            kept = np.asarray(function(*arrays, threshold)).astype(int).ravel().tolist()
        except Exception as error:  # refusing bad input is as good as leaving it out
            return (
                None
                if expected is None or not finite
                else f"it raised {type(error).__name__}: {error!s:.150}"
            )
    if expected is None:
        return "it accepted the threshold"
    if any(a.tobytes() != b.tobytes() for a, b in zip(arrays, originals, strict=True)):
        return "it wrote into its input"
    if kept == expected:
        return None

    what = "it kept another box than the first of the best"
    if len(set(kept)) < len(kept) or not set(kept) <= set(range(len(scores))):
        what = "its indices are repeated or out of range"
    elif sorted(kept) == sorted(expected):
        what = "its indices are not best first"
    elif not finite:
        what = "it lost a good box" if set(expected) - set(kept) else "it kept a non-finite box"
    else:
        overlapping = (box_iou(corners, corners) > threshold) & (classes[:, None] == classes)
        if np.triu(overlapping[np.ix_(kept, kept)], 1).any():
            what = "two kept boxes overlap above the threshold"
        elif any(not overlapping[kept, box].any() for box in range(len(scores)) if box not in kept):
            what = "it dropped a box that no kept box overlaps above the threshold"
    return f"{what}: expected {expected}, got {kept}"
