"""Tensors as .npy, as text, or as the raw little-endian bytes that C writes in one line."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from npyolox._base.arrays import Array
from npyolox._base.files import read_text
from npyolox.errors import InputError

TENSOR_SUFFIXES = (".npy", ".bin", ".raw")
TEXT_SUFFIXES = (".txt", ".csv")
_TO_SPACES = str.maketrans(",;[]", "    ")


def read_tensor(path: Path, dtype: DTypeLike = "<f4") -> Array:
    """Return an .npy file's array, or another file's values in one dimension."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        try:
            return np.array(read_text(path).translate(_TO_SPACES).split(), np.float64)
        except ValueError as error:
            raise InputError(f"{path}: it should hold only numbers ({error})") from None
    if path.suffix.lower() != ".npy":
        size = np.dtype(dtype).itemsize
        if path.stat().st_size % size:
            raise InputError(
                f"{path}: its size is not a multiple of {size} bytes; write {np.dtype(dtype)}"
            )
        return np.fromfile(path, dtype)
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise InputError(
            f"{path}: not a whole .npy array ({error}); name raw floats .bin"
        ) from error
    if array.dtype.kind not in "fiub":
        raise InputError(f"{path}: it holds {array.dtype}, not numbers")
    return array


def reshape_to_expected(array: Array, shape: tuple[int, ...], name: object) -> Array:
    """Give an array the expected shape if it is flat, or lacks only axes of length 1."""
    squeezed = tuple(side for side in shape if side != 1)
    if array.size == math.prod(shape) and (array.ndim == 1 or array.squeeze().shape == squeezed):
        return array.reshape(shape)
    raise InputError(
        f"{name}: expected shape {list(shape)}, that is {math.prod(shape)} values, got "
        f"{list(array.shape)}; check the model, the input size and the type of raw values"
    )
