"""A check of a user's non-maximum suppression (NMS) function against `npyolox.reference.nms`.

The check runs the function on a fixed list of edge cases, and on random inputs that Hypothesis
generates. Each rule that the function breaks is reported as a `Departure`, together with a minimal
input that reproduces the problem.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from npyolox import reference
from npyolox._base.arrays import Array, as_floats
from npyolox._base.extras import import_optional
from npyolox.ops.boxes import box_iou
from npyolox.validate.kit.nms_edge_cases import NMS_EDGE_CASES, NmsInput

Nms = Callable[..., Any]  # The function under test. `nms_departures` describes its arguments.
# A problem finder runs the function under test on one input. It returns a description of what went
# wrong, or None if the result is correct.
_ProblemFinder = Callable[[NmsInput], str | None]

_GREEDY_RULE = "a box is dropped if and only if a better kept box overlaps it"
# Random inputs use these IoU thresholds. Their boxes are small and have integer corners, so an IoU
# can be exactly 0.45 but never 0.4501. The result then does not depend on how the function treats
# an IoU that equals the threshold.
_IOU_THRESHOLDS = (0.4501, 0.2001, 0.7001)


class Departure(NamedTuple):
    """A rule that an NMS function breaks, with a minimal input that shows the problem.

    Attributes:
        name: The short name of the test case, such as ``ties``.
        rule: The rule that the test case checks, in words.
        example: The input, with ``boxes``, ``scores``, ``iou_threshold`` and ``class_ids``.
        problem: A description of what the function did wrong on that input.
    """

    name: str
    rule: str
    example: NmsInput
    problem: str

    def __str__(self) -> str:
        boxes, scores, iou_threshold, class_ids = self.example
        arguments = [
            f"boxes={boxes.tolist()}",
            f"scores={scores.astype(float).round(4).tolist()}",
            f"iou_threshold={iou_threshold}",
        ]
        if class_ids is not None and class_ids.any():
            arguments.append(f"class_ids={class_ids.tolist()}")
        return f"{self.name} ({self.rule}): {self.problem}\n  {', '.join(arguments)}"


def check_nms(function: Nms, *, batched: bool = False, examples: int = 200) -> None:
    """Raise ``AssertionError`` if an NMS function breaks any rule of `npyolox.reference.nms`.

    The message lists each broken rule with an example. The arguments are those of `nms_departures`.
    """
    departures = nms_departures(function, batched=batched, examples=examples)
    if departures:
        raise AssertionError("\n".join(str(departure) for departure in departures))


def nms_departures(function: Nms, *, batched: bool = False, examples: int = 200) -> list[Departure]:
    """Return a `Departure` for each rule of `npyolox.reference.nms` that an NMS function breaks.

    The function is run on known edge cases and on random inputs. The random inputs have a fixed
    seed, so the result is repeatable.

    Args:
        function: The function to test. It is called with ``(boxes, scores, iou_threshold)``, as two
            NumPy arrays and a float, and must return the kept indices, highest score first.
        batched: Whether the function runs NMS for each class, like torchvision's ``batched_nms``.
            If true, the function is called with ``(boxes, scores, class_ids, iou_threshold)``.
        examples: The number of random inputs to try of each kind. The kinds are inputs with
            distinct scores, with tied scores and, if ``batched``, with negative coordinates.
    """
    find_problem = functools.partial(_find_problem, function, batched)
    strategies = _make_strategies(class_count=3 if batched else 1)
    departures = []

    # The test case "greedy" checks the basic algorithm, on random inputs with nothing unusual.
    greedy_failure = _search_for_failure(strategies["greedy"], find_problem, examples)
    if greedy_failure is not None:
        departures.append(_make_departure("greedy", _GREEDY_RULE, greedy_failure, find_problem))
    # A function that fails on those inputs would also fail the random searches for the edge cases
    # below. Those searches are then skipped, because they would blame the wrong rule.
    passes_ordinary_inputs = greedy_failure is None

    for name, (rule, edge_case) in NMS_EDGE_CASES.items():
        if name == "classes" and not batched:  # Only a batched function receives class ids.
            continue
        failing_input = None
        if find_problem(edge_case):
            failing_input = edge_case
        elif name in strategies and passes_ordinary_inputs:
            failing_input = _search_for_failure(strategies[name], find_problem, examples)
        if failing_input is not None:
            departures.append(_make_departure(name, rule, failing_input, find_problem))
    return departures


def _make_strategies(class_count: int) -> dict[str, Any]:
    """Return the Hypothesis strategy for each test case that has a random search, by case name."""
    # This import needs Hypothesis, which is optional, so it cannot be at the top of the module.
    from npyolox.testing.strategies import boxes, nms_inputs

    ordinary_boxes = boxes(min_count=1, max_count=8)
    # Some functions keep the classes apart by shifting each class's boxes by a different distance.
    # With negative coordinates, the shifted boxes of two classes can still overlap.
    signed_boxes = boxes(min_count=1, max_count=8, lowest=-12)
    return {
        "greedy": nms_inputs(ordinary_boxes, _IOU_THRESHOLDS, ties=False, classes=class_count),
        "ties": nms_inputs(ordinary_boxes, _IOU_THRESHOLDS, ties=True, classes=class_count),
        "classes": nms_inputs(signed_boxes, _IOU_THRESHOLDS, ties=False, classes=class_count),
    }


def _search_for_failure(
    strategy: Any, find_problem: _ProblemFinder, max_examples: int
) -> NmsInput | None:
    """Return a random input on which the function fails, or ``None`` if the search finds none."""
    hypothesis = import_optional("hypothesis", "testing")
    settings = hypothesis.settings(
        max_examples=max_examples,
        phases=("generate", "shrink"),
        derandomize=True,
        database=None,
        deadline=None,
    )
    try:
        failing_input: NmsInput = hypothesis.find(strategy, find_problem, settings=settings)
    except hypothesis.errors.NoSuchExample:
        return None
    return failing_input


def _make_departure(
    name: str, rule: str, failing_input: NmsInput, find_problem: _ProblemFinder
) -> Departure:
    example = _remove_unneeded_boxes(failing_input, find_problem)
    problem = find_problem(example) or "the function failed once, but passed when it was run again"
    return Departure(name, rule, example, problem)


def _remove_unneeded_boxes(example: NmsInput, find_problem: _ProblemFinder) -> NmsInput:
    """Remove boxes from a failing input, one at a time, as long as the same problem occurs."""

    def find_problem_summary(nms_input: NmsInput) -> str:
        # A problem has the form "summary: details". The details, such as indices, change as boxes
        # are removed, so only the summaries are compared.
        problem = find_problem(nms_input) or ""
        summary, _, _ = problem.partition(":")
        return summary

    for index in reversed(range(len(example.boxes))):
        if len(example.boxes) == 1:
            break
        smaller_example = _remove_box(example, index)
        if find_problem_summary(smaller_example) == find_problem_summary(example):
            example = smaller_example
    return example


def _remove_box(nms_input: NmsInput, index: int) -> NmsInput:
    boxes, scores, iou_threshold, class_ids = nms_input
    is_retained = np.arange(len(boxes)) != index
    if class_ids is not None:
        class_ids = class_ids[is_retained]
    return NmsInput(boxes[is_retained], scores[is_retained], iou_threshold, class_ids)


def _find_problem(function: Nms, batched: bool, nms_input: NmsInput) -> str | None:
    """Run the function on one input, and describe the first problem. ``None`` means no problem."""
    boxes, scores, iou_threshold, _ = nms_input
    original_arrays = [boxes, scores]
    if batched:
        original_arrays.append(_get_class_ids(nms_input))
    passed_arrays = [array.copy() for array in original_arrays]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected_indices = _run_reference(nms_input)  # None if the threshold is invalid
        try:
            result = function(*passed_arrays, iou_threshold)
            kept_indices = np.asarray(result).astype(int).ravel().tolist()
        except Exception as error:
            # Raising is correct for an invalid threshold, and acceptable for non-finite values.
            if expected_indices is None or not _is_finite(nms_input):
                return None
            return f"the function raised {type(error).__name__}: {str(error)[:150]}"

    if expected_indices is None:
        return "the function accepted an invalid threshold"
    for passed, original in zip(passed_arrays, original_arrays, strict=True):
        if passed.tobytes() != original.tobytes():
            return "the function modified an input array"
    if kept_indices == expected_indices:
        return None
    summary = _describe_wrong_indices(nms_input, kept_indices, expected_indices)
    return f"{summary}: expected {expected_indices}, got {kept_indices}"


def _run_reference(nms_input: NmsInput) -> list[int] | None:
    """Return the indices that the reference keeps, or ``None`` if it rejects the threshold."""
    boxes, scores, iou_threshold, _ = nms_input
    class_ids = _get_class_ids(nms_input)
    try:
        groups = reference.nms(as_floats("boxes", boxes), scores, class_ids, iou_threshold)
    except ValueError:
        return None
    # Each group is a kept box, followed by the boxes that it suppresses.
    return [group[0] for group in groups]


def _describe_wrong_indices(
    nms_input: NmsInput, kept_indices: list[int], expected_indices: list[int]
) -> str:
    """Name the most basic way in which the function's result differs from the expected one."""
    boxes, _, iou_threshold, _ = nms_input
    all_indices = set(range(len(boxes)))
    has_duplicates = len(set(kept_indices)) < len(kept_indices)
    if has_duplicates or not all_indices.issuperset(kept_indices):
        return "the function returned indices that are repeated or out of range"
    if sorted(kept_indices) == sorted(expected_indices):
        return "the function returned the right indices in the wrong order"
    if not _is_finite(nms_input):
        if set(expected_indices) - set(kept_indices):
            return "the function dropped a finite box that the reference keeps"
        return "the function kept a non-finite box"

    class_ids = _get_class_ids(nms_input)
    is_same_class = class_ids[:, None] == class_ids
    is_overlapping = (box_iou(boxes, boxes) > iou_threshold) & is_same_class
    overlaps_among_kept = is_overlapping[np.ix_(kept_indices, kept_indices)]
    if np.triu(overlaps_among_kept, k=1).any():
        return "the function kept two boxes that overlap above the threshold"
    for dropped_index in all_indices - set(kept_indices):
        if not is_overlapping[kept_indices, dropped_index].any():
            return "the function dropped a box that no kept box overlaps above the threshold"
    # No two kept boxes overlap, and each dropped box overlaps a kept box. The only mistake that
    # remains is the order in which the function visited the boxes.
    return "the function did not prefer the highest score and then the lowest index"


def _get_class_ids(nms_input: NmsInput) -> Array:
    """Return the class ids of an input. If it has none, every box is in class 0."""
    if nms_input.class_ids is None:
        return np.zeros(len(nms_input.scores), np.int64)
    return nms_input.class_ids


def _is_finite(nms_input: NmsInput) -> bool:
    return bool(np.isfinite(nms_input.boxes).all() and np.isfinite(nms_input.scores).all())
