"""Tests of the *agreement* between the results of two detectors on the same photos.

The agreement is the share of all the boxes, weighted by confidence, that have a match in the other
detector's result.
"""

import numpy as np
import pytest

from npyolox import Detections
from npyolox.stages.agreement import agreement_over_photos

# The columns are x1, y1, x2, y2, the confidence and the class id.
ONE_BOX = Detections.from_table(np.array([[0, 0, 10, 10, 0.5, 0]]))
NO_BOXES = ONE_BOX[:0]


def test_the_agreement_is_averaged_over_boxes_and_not_over_photos():
    # Each list has a result for each of two photos. Only detector A finds a box in the last photo,
    # so 2 of the 3 boxes have a match. An average over the photos would be (1 + 0) / 2 instead.
    results_of_a = [ONE_BOX, ONE_BOX]
    results_of_b = [ONE_BOX, NO_BOXES]
    assert agreement_over_photos(results_of_a, results_of_b) == pytest.approx(2 / 3)
