"""Draw the results of `npyolox compare` and `npyolox eval`, with boxes coloured by verdict.

Both commands check a set of actual detections against an expected set. The expected set is another
implementation's detections in `compare`, and the ground truth in `eval`. Each detection then gets
one of these verdicts:

- ``matched``: the detection is in both sets.
- ``flipped``: the detection is in only one set, but it is so close to a threshold that numerical
  noise could have flipped the decision to keep it.
- ``missing``: the detection is only in the expected set.
- ``extra``: the detection is only in the actual set.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from npyolox.detections import Detections
from npyolox.photos.images import ImageLike, load_image, to_pillow
from npyolox.render.labels import Label
from npyolox.render.painting import paint_labelled_boxes
from npyolox.render.style import Colour, make_labels

# The verdicts are listed from the least serious to the most serious.
VERDICT_COLOURS = {
    "matched": (0, 158, 115),  # green
    "flipped": (240, 228, 66),  # yellow
    "missing": (0, 114, 220),  # blue
    "extra": (213, 60, 0),  # red
}


class _VerdictGroup(NamedTuple):
    """Detections that share a verdict, and the text that goes before each one's class name."""

    detections: Detections
    verdict: str
    label_prefix: str


def draw_comparison(
    image: ImageLike,
    detections_by_verdict: Mapping[str, Sequence[Detections]],
    show_verdicts: bool = True,
) -> Image.Image:
    """Return a copy of the photo that shows how two implementations' detections compare.

    Args:
        detections_by_verdict: For each verdict, a list of the `Detections` to draw, such as one
            from each implementation. For ``matched``, only the first item is drawn, because both
            implementations have the same boxes.
        show_verdicts: Whether each label starts with its verdict, as in "missing: dog 0.80".
    """
    groups = []
    for verdict in reversed(VERDICT_COLOURS):  # the most serious verdict first
        detection_sets = detections_by_verdict.get(verdict, ())
        if verdict == "matched":
            detection_sets = detection_sets[:1]
        label_prefix = f"{verdict}: " if show_verdicts else ""
        groups += [
            _VerdictGroup(detections, verdict, label_prefix) for detections in detection_sets
        ]
    return _draw_groups(image, groups)


def draw_evaluation(
    image: ImageLike, hits: Detections, missed: Detections, false_alarms: Detections
) -> Image.Image:
    """Return a copy of the photo that shows how detections compare with the ground truth.

    Args:
        hits: The true positives, which are drawn in green.
        missed: The ground-truth objects that were not detected, which are drawn in blue.
        false_alarms: The false positives, which are drawn in red.
    """
    groups = [
        _VerdictGroup(false_alarms, "extra", label_prefix="false "),
        _VerdictGroup(missed, "missing", label_prefix="missed "),
        _VerdictGroup(hits, "matched", label_prefix=""),
    ]
    return _draw_groups(image, groups)


def _draw_groups(image: ImageLike, groups: Sequence[_VerdictGroup]) -> Image.Image:
    """Draw the groups on a copy of the photo. Earlier groups get the better label positions."""
    picture = to_pillow(load_image(image))
    box_arrays = [np.empty((0, 4))]  # lets np.concatenate work when there are no groups
    labels: list[Label] = []
    colours: list[Colour] = []
    for detections, verdict, label_prefix in groups:
        has_scores = not np.isnan(detections.confidence).any()  # the scores of ground truth are NaN
        plain_labels = make_labels(detections, labels=True, show_scores=has_scores, ascii_only=True)
        # A label is a tuple of texts: the class name, followed by the score if that is shown.
        for class_name, *optional_score in plain_labels:
            labels.append((label_prefix + class_name, *optional_score))
            colours.append(VERDICT_COLOURS[verdict])
        box_arrays.append(detections.xyxy)
    paint_labelled_boxes(picture, np.concatenate(box_arrays), labels, colours)
    return picture
