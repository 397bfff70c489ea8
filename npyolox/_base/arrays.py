"""The package's array and shape types, and the functions that validate arguments.

Each ``as_...`` function takes the name of an argument and the value that the user passed. It
returns the value in a standard form, or raises an `InputError` that names the argument.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from npyolox.errors import InputError

Array = NDArray[Any]
Shape = tuple[int, int]  # (height, width)
ShapeLike = int | Sequence[int]  # (height, width), or the side of a square

_FLOAT32 = np.dtype(np.float32)
_INTEGER_TYPES = (int, np.integer)
_NUMERIC_DTYPE_KINDS = "fiub"  # NumPy's codes for float, signed integer, unsigned integer and bool


def as_floats(name: str, values: ArrayLike) -> Array:
    """Return ``values`` as a float32 or float64 array, without copying if possible.

    float32 stays float32. float16 is widened to float32, because the area of a box of 256 x 256
    pixels already overflows float16. All other numbers become float64.
    """
    if type(values) is np.ndarray and values.dtype is _FLOAT32:
        return values  # This shortcut saves time in the most common case.
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        raise InputError(f"{name} must hold numbers, got {array.dtype}")
    is_float16_or_float32 = array.dtype.kind == "f" and array.itemsize <= _FLOAT32.itemsize
    return array.astype(np.float32 if is_float16_or_float32 else np.float64, copy=False)


def as_boxes(name: str, boxes: ArrayLike) -> Array:
    """Return ``boxes`` as a float array ``[N, 4]``. An empty list becomes a ``[0, 4]`` array."""
    array = as_floats(name, boxes)
    if array.shape == (0,):
        return array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4:
        raise InputError(f"{name} must have shape [N, 4], got {list(array.shape)}")
    return array


def check_one_per_box(name: str, values: Array, num_boxes: int) -> Array:
    """Return ``values`` unchanged, after checking that its shape is ``[num_boxes]``."""
    if values.shape != (num_boxes,):
        raise InputError(
            f"{name} must have shape [{num_boxes}], one per box, got {list(values.shape)}"
        )
    return values


def as_fraction(name: str, value: float) -> float:
    """Return a number from 0 to 1, such as a threshold, as a Python float.

    The type matters when the threshold is compared with float32 scores. NumPy first rounds a Python
    float to float32, so a score of 0.3 equals a threshold of 0.3. If the threshold were a
    ``np.float64``, NumPy might compare in float64, where the two values differ slightly.
    """
    try:
        if 0 <= value <= 1:
            return float(value)
    except (TypeError, ValueError):
        pass  # The value is not a single number.
    raise InputError(f"{name} must be a number from 0 to 1, got {value!r}")


def as_count(name: str, value: int, minimum: int = 1) -> int:
    """Return ``value`` as a Python int, after checking that it is an integer >= ``minimum``."""
    if not isinstance(value, _INTEGER_TYPES) or value < minimum:
        raise InputError(f"{name} must be a whole number, {minimum} or more, got {value!r}")
    return int(value)


def as_shape(name: str, shape: ShapeLike) -> Shape:
    """Return a positive ``(height, width)``, given either that pair or the side of a square."""
    try:
        height, width = (shape, shape) if isinstance(shape, _INTEGER_TYPES) else shape
        if height > 0 and width > 0:
            # Unlike int(), operator.index raises TypeError for a float instead of truncating it.
            return operator.index(height), operator.index(width)
    except (TypeError, ValueError):
        pass  # The shape is not a pair of integers.
    raise InputError(f"{name} must be (height, width) in whole pixels, got {shape!r}")


def as_choice(name: str, value: str, choices: Sequence[str]) -> str:
    """Return ``value`` unchanged, after checking that it is one of ``choices``."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def as_flag(name: str, value: bool) -> bool:
    """Return ``value`` as a bool. Strings are rejected, because ``bool("false")`` is True."""
    if isinstance(value, str) or value not in (True, False):
        raise InputError(f"{name} must be True or False, got {value!r}")
    return bool(value)
