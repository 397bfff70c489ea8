"""An assertion that compares two sets of detections, for use in any test framework."""

from __future__ import annotations

from numpy.typing import ArrayLike

from npyolox._base.rounding import format_rounded_up
from npyolox.detections import Detections
from npyolox.io.results.readers import as_detections
from npyolox.validate.matching import Tolerance, match_detections, min_tolerance_to_match

# The failure message lists at most this many missing detections and this many extra detections.
_MAX_LISTED_DETECTIONS = 10


def assert_detections_close(
    actual: Detections | ArrayLike,
    expected: Detections | ArrayLike,
    *,
    box_tol: float = 1e-2,
    score_tol: float = 1e-4,
) -> None:
    """Raise ``AssertionError`` unless the actual and expected detections match, in any order.

    A detection that contains NaN matches nothing. The error message lists the unmatched detections
    and gives the smallest tolerances that would pass.

    Args:
        actual: A `Detections`, or ``[N, 6]`` rows of x1, y1, x2, y2, confidence, class.
        expected: The correct detections, also as a `Detections` or as ``[N, 6]`` rows.
        box_tol: The largest allowed difference in each box coordinate, in the unit of the boxes.
        score_tol: The largest allowed difference in confidence.
    """
    expected = as_detections(expected)
    actual = as_detections(actual)
    matching = match_detections(expected, actual, Tolerance(box_tol, score_tol))
    if matching.is_complete:
        return

    min_tolerance = min_tolerance_to_match(expected, actual)
    if min_tolerance is None:
        advice = "no tolerance would pass"  # for example, because the classes differ
    else:
        box, score = format_rounded_up(min_tolerance.box), format_rounded_up(min_tolerance.score)
        advice = f"box_tol={box}, score_tol={score} would pass"
    raise AssertionError(
        f"{len(matching.missing)} missing and {len(matching.extra)} extra detections; {advice}\n"
        f"missing: {expected[matching.missing[:_MAX_LISTED_DETECTIONS]]}\n"
        f"extra: {actual[matching.extra[:_MAX_LISTED_DETECTIONS]]}"
    )
