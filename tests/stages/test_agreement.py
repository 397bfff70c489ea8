"""Tests of the agreement between the results of two detectors on the same photos."""

import numpy as np
import pytest

from npyolox import Detections
from npyolox.stages.agreement import agreement_over_photos

ONE_BOX = Detections.from_table(np.array([[0, 0, 10, 10, 0.5, 0]]))
NO_BOXES = ONE_BOX[:0]


def test_the_agreement_weighs_boxes_and_not_photos():
    # Two of the three boxes match. The mean of the two photos' agreements would be 1/2.
    assert agreement_over_photos([ONE_BOX, ONE_BOX], [ONE_BOX, NO_BOXES]) == pytest.approx(2 / 3)
