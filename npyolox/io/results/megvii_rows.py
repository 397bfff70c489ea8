"""Read the seven-column detections that Megvii's ``yolox.utils.postprocess`` returns.

The columns are x1, y1, x2, y2, objectness, class confidence and class id. Other tools write seven
columns in other orders, so rows without a header are accepted only if their values rule those out.
"""

from __future__ import annotations

import numpy as np

from npyolox._base.arrays import Array
from npyolox.errors import InputError
from npyolox.io.results.form import PortFormat

MEGVII_ROW_LENGTH = 7

# A score is at most 1, and so is a corner in fractions of the image, unless the box sticks out a
# little. A larger corner must be in pixels.
_MAX_FRACTION = 2


def from_megvii_rows(rows: Array, form: PortFormat, location: str) -> Array:
    """Convert ``[N, 7]`` to ``[N, 6]`` result rows, in which the score is the product of both.

    Raises:
        InputError: If the values do not prove that the columns are Megvii's.
    """
    used_rows = rows[rows.any(axis=1)]  # Rows of zeros only pad a buffer.
    if len(used_rows) and not _has_megvii_columns(used_rows, form):
        raise InputError(
            f"{location}: the seven columns are not clearly Megvii's x1, y1, x2, y2 in pixels, "
            "objectness, class confidence and class; add a header, or use --form with columns=... "
            "or units=input-fraction (in Python, pass [N, 6] rows)"
        )
    x1, y1, x2, y2, objectness, class_confidence, class_id = rows.T
    return np.column_stack([x1, y1, x2, y2, objectness * class_confidence, class_id])


def _has_megvii_columns(rows: Array, form: PortFormat) -> bool:
    x1, y1, x2, y2, objectness, class_confidence, class_id = rows.T
    probabilities = np.concatenate([objectness, class_confidence])
    has_corners = form.box in ("auto", "xyxy") and (x1 <= x2).all() and (y1 <= y2).all()
    has_probabilities = (probabilities >= 0).all() and (probabilities <= 1).all()
    # In "box, score, class, track id", the sixth column is whole too.
    has_class_last = _are_whole(class_id) and not _are_whole(class_confidence)
    # In PINTO's "batch index, class, score, box", the first column is whole and the third is small.
    if form.units.endswith("fraction"):
        starts_with_box = not _are_whole(x1)
    else:
        starts_with_box = x2.max() > _MAX_FRACTION
    return bool(has_corners and has_probabilities and has_class_last and starts_with_box)


def _are_whole(values: Array) -> bool:
    return bool((values == values.round()).all())
