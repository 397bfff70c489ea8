"""The ``--form`` option of ``npyolox compare``, which describes the format of a port's files.

A port is a user's own implementation of the YOLOX pipeline, and ``npyolox compare`` checks its
results against npyolox's. The files that a port writes do not always show what their numbers mean:
four numbers may be two corners, or a corner and a size. The user states the meaning with
``--form field=value,...``, and the code that reads the port's tables and tensors follows it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.named import NamedConventions, check_choices
from npyolox.errors import InputError
from npyolox.ops.boxes import cxcywh_to_xyxy

# "ltwh" is left, top, width, height, and "cxcywh" is centre x, centre y, width, height.
BoxFormat = Literal["auto", "xyxy", "yxyx", "ltwh", "cxcywh"]


@dataclass(frozen=True)
class PortFormat:
    """The fields of ``--form``.

    A field that is ``auto`` is inferred from the files. If the files are ambiguous, the reader
    raises an error that names the field to set.

    Attributes:
        columns: The column names of a table or array that has no header, as in
            ``class:score:y1:x1:y2:x2``.
        box: The format of the four numbers of a box.
        units: The unit of box coordinates: pixels of the photo, pixels of the model's input, or
            fractions of the photo's or the input's size.
        scores: The highest possible score, which is 1 or 100.
        dtype: The data type of the values in raw output files, which are headerless dumps of the
            model's output tensors.
        scale: The quantisation scale of the outputs: one value for all of them, or one for each
            output, as in ``0.1/0.2/0.1``.
        zero_point: The quantisation zero point of the outputs, written like ``scale``.
        input_scale: The quantisation scale of the input tensor.
        input_zero_point: The quantisation zero point of the input tensor.
        transposed: Whether raw output files have the channel axis first where the model has it
            last, or the reverse, such as ``[1, 85, 8400]`` instead of ``[1, 8400, 85]``.
    """

    columns: str = ""
    box: BoxFormat = "auto"
    units: Literal["auto", "photo", "input", "photo-fraction", "input-fraction"] = "auto"
    scores: Literal["auto", "1", "100"] = "auto"
    dtype: Literal["auto", "float32", "float16", "float64", "int8", "uint8"] = "auto"
    scale: str = ""
    zero_point: str = "0"
    input_scale: float = 1.0
    input_zero_point: float = 0.0
    transposed: bool = False

    def __post_init__(self) -> None:
        check_choices(self)

    @classmethod
    def parse(cls, text: str | None) -> PortFormat:
        """Parse ``field=value,...``. Fields that the text does not mention keep their defaults."""
        if not text:
            return cls()
        # This reuses the parser of `NamedConventions`, which takes "name,field=value,..." and
        # changes those fields of the object with that name. Here that object holds the defaults.
        return NamedConventions("form", {"default": cls()}).resolve(f"default,{text}")

    def quantization(self, output_index: int, output_count: int) -> tuple[float, float]:
        """Return the scale and zero point of one of a model's outputs."""
        try:
            scale = _value_for_output(self.scale, output_index, output_count)
            zero_point = _value_for_output(self.zero_point, output_index, output_count)
        except ValueError:
            raise InputError(
                "integer outputs need --form scale=S,zero_point=Z, where S and Z are one value or "
                f"{output_count} values separated by /; raw files also need dtype=int8 or "
                "dtype=uint8"
            ) from None
        return scale, zero_point


def _value_for_output(text: str, output_index: int, output_count: int) -> float:
    """Return one output's value from text such as ``0.1`` or ``0.1/0.2/0.1``."""
    values = text.split("/")
    if len(values) == 1:
        return float(values[0])
    if len(values) != output_count:
        raise ValueError(f"expected 1 or {output_count} values, got {len(values)}")
    return float(values[output_index])


def to_corners(boxes: Array, box_format: BoxFormat) -> Array:
    """Convert ``[N, 4]`` boxes from ``box_format`` to x1, y1, x2, y2."""
    if box_format == "ltwh":
        top_left = boxes[:, :2]
        size = boxes[:, 2:]
        return np.hstack([top_left, top_left + size])
    if box_format == "cxcywh":
        return cxcywh_to_xyxy(boxes)
    if box_format == "yxyx":
        swap_x_and_y = [1, 0, 3, 2]
        return boxes[:, swap_x_and_y]
    return boxes
