"""Read the tensors that a user's own implementation of the YOLOX pipeline has saved.

The commands ``npyolox compare`` and ``npyolox vectors`` check such tensors against npyolox's. A
tensor may be saved as an ``.npy`` file, as numbers in a text file, or as raw little-endian bytes,
such as ``fwrite`` writes in C. Only ``.npy`` stores a shape, so callers restore the shape with
`reshape_to_expected`.
"""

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

_PUNCTUATION_TO_SPACES = str.maketrans(dict.fromkeys(",;[]", " "))
_NUMERIC_DTYPE_KINDS = "fiub"  # float, signed integer, unsigned integer and boolean


def read_tensor(path: Path, dtype: DTypeLike = "<f4") -> Array:
    """Return the array in an ``.npy`` file, or the values in a text or raw file as a 1-D array.

    ``dtype`` is the type of the values in a raw file. The default is little-endian float32.
    """
    suffix = path.suffix.lower()
    if suffix in TEXT_SUFFIXES:
        return _read_text_tensor(path)
    if suffix == ".npy":
        return _read_npy_tensor(path)
    return _read_raw_tensor(path, dtype)


def reshape_to_expected(array: Array, shape: tuple[int, ...], name: object) -> Array:
    """Reshape an array that is 1-D, or that differs from ``shape`` only in axes of length 1.

    Any other array is rejected, because its values may be in a different order. ``name``
    identifies the array in the error message.
    """
    expected_size = math.prod(shape)
    squeezed_shape = tuple(length for length in shape if length != 1)
    has_compatible_axes = array.ndim == 1 or array.squeeze().shape == squeezed_shape
    if array.size != expected_size or not has_compatible_axes:
        raise InputError(
            f"{name}: expected shape {list(shape)}, that is {expected_size} values, got "
            f"{list(array.shape)}; check the model, the input size and the type of raw values"
        )
    return array.reshape(shape)


def _read_text_tensor(path: Path) -> Array:
    try:
        values = read_text(path).translate(_PUNCTUATION_TO_SPACES).split()
        return np.array(values, np.float64)
    except ValueError as error:
        raise InputError(f"{path}: the file should hold only numbers ({error})") from None


def _read_npy_tensor(path: Path) -> Array:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise InputError(
            f"{path}: not a complete .npy array ({error}); if the file holds raw values, give it "
            "the suffix .bin"
        ) from error
    if array.dtype.kind not in _NUMERIC_DTYPE_KINDS:
        raise InputError(f"{path}: the array holds {array.dtype}, not numbers")
    return array


def _read_raw_tensor(path: Path, dtype: DTypeLike) -> Array:
    bytes_per_value = np.dtype(dtype).itemsize
    if path.stat().st_size % bytes_per_value != 0:
        raise InputError(
            f"{path}: the file size is not a multiple of {bytes_per_value} bytes; write the "
            f"values as {np.dtype(dtype)}"
        )
    return np.fromfile(path, dtype)
