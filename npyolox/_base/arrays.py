"""Array types, and the checks that turn arguments into them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from npyolox.errors import InputError

Array = NDArray[Any]
Shape = tuple[int, int]  # (height, width)
ShapeLike = int | Sequence[int]

_SINGLE = np.dtype(np.float32)
_WHOLE = (int, np.integer)


def as_floats(name: str, values: ArrayLike) -> Array:
    """Return ``values`` in the working precision: float32 stays, and float16 widens to it.

    Anything else becomes float64. Half precision would overflow on the area of a 256 px box.
    """
    if type(values) is np.ndarray and values.dtype is _SINGLE:
        return values
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold numbers, got {array.dtype}")
    single = array.dtype.kind == "f" and array.itemsize <= 4
    return array.astype(np.float32 if single else np.float64, copy=False)


def as_boxes(name: str, boxes: ArrayLike) -> Array:
    """Return ``boxes`` as floats ``[N, 4]``. An empty list is no boxes."""
    array = as_floats(name, boxes)
    if array.shape == (0,):
        return array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4:
        raise InputError(f"{name} must have shape [N, 4], got {list(array.shape)}")
    return array


def check_one_per_box(name: str, values: Array, count: int) -> Array:
    """Return ``values`` if its shape is ``[count]``."""
    if values.shape != (count,):
        raise InputError(f"{name} must have shape [{count}], one per box, got {list(values.shape)}")
    return values


def as_fraction(name: str, value: float) -> float:
    """Return a threshold as a Python float, which NumPy rounds to the array's precision."""
    try:
        if 0 <= value <= 1:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be a number from 0 to 1, got {value!r}")


def as_count(name: str, value: int, minimum: int = 1) -> int:
    """Return ``value`` if it is a whole number, ``minimum`` or more."""
    if not isinstance(value, _WHOLE) or value < minimum:
        raise InputError(f"{name} must be a whole number, {minimum} or more, got {value!r}")
    return int(value)


def as_shape(name: str, shape: ShapeLike) -> Shape:
    """Return ``(height, width)`` from such a pair, or from one side of a square."""
    try:
        height, width = (shape, shape) if isinstance(shape, _WHOLE) else shape
        if height > 0 and width > 0:
            return operator.index(height), operator.index(width)
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be (height, width) in whole pixels, got {shape!r}")


def as_choice(name: str, value: str, choices: Sequence[str]) -> str:
    """Return ``value`` if it is one of the choices, so that a typo is never taken in silence."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
    return value


def as_flag(name: str, value: bool) -> bool:
    """Return ``value`` if it is true or false. The text "false" would count as true."""
    if isinstance(value, str) or value not in (True, False):
        raise InputError(f"{name} must be True or False, got {value!r}")
    return bool(value)
