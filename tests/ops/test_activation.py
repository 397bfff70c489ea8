"""Tests of `sigmoid` and `logit_floor`.

`logit_floor` converts a probability threshold to a logit threshold. Post-processing discards the
logits below that threshold without computing their sigmoid. `reference` is npyolox's plain,
unoptimised implementation.
"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from npyolox import reference, sigmoid
from npyolox.ops.activation import logit_floor

LOGIT_ARRAYS = st.lists(st.floats(allow_nan=False, width=32), min_size=1).map(np.float32)


@given(LOGIT_ARRAYS)
def test_sigmoid_is_bounded_monotonic_and_symmetric_without_overflow_errors(logits):
    with np.errstate(all="raise"):
        probabilities = sigmoid(np.sort(logits))
    assert (probabilities >= 0).all()
    assert (probabilities <= 1).all()
    assert (np.diff(probabilities) >= -1e-7).all()  # This allows for float32 rounding.
    np.testing.assert_allclose(sigmoid(logits) + sigmoid(-logits), 1, atol=2e-7)


@given(LOGIT_ARRAYS)
def test_sigmoid_matches_the_reference_computed_in_float64(logits):
    expected = reference.sigmoid(logits.astype(np.float64))
    np.testing.assert_allclose(sigmoid(logits), expected, rtol=1e-6, atol=1e-37)


def test_sigmoid_accepts_scalars_integers_and_float16():
    assert sigmoid(0) == 0.5
    assert sigmoid([-1000, 1000]).tolist() == [0, 1]
    assert sigmoid(np.float16([-20])).dtype == np.float32


@given(st.floats(-80, 30, width=32).map(np.float32))
def test_logit_floor_keeps_a_logit_whose_sigmoid_equals_the_threshold(logit):
    threshold = float(sigmoid(logit))
    assert logit >= logit_floor(threshold)
