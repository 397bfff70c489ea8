"""How a port writes its numbers, where its files cannot show that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.named import NamedConventions, check_choices
from npyolox.errors import InputError
from npyolox.ops.boxes import cxcywh_to_xyxy

BoxForm = Literal["auto", "xyxy", "yxyx", "ltwh", "cxcywh"]


@dataclass(frozen=True)
class Form:
    """What ``--form`` states. ``auto`` is read from the files, and refused if they do not show it.

    Attributes:
        columns: The header that a table or an array lacks, as in ``class:score:y1:x1:y2:x2``.
        box: What four unnamed numbers, or ``x,y,w,h``, mean.
        units: Pixels of the photo or of the model's input, or fractions of either.
        scores: Whether scores go up to 1 or to 100.
        dtype: The type of raw outputs.
        scale, zero_point: Of quantised outputs, as in ``0.1/0.2/0.1`` if each has its own.
        input_scale, input_zero_point: Of a quantised input.
        transposed: Whether raw outputs have their channels on the other end.
    """

    columns: str = ""
    box: BoxForm = "auto"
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
    def parse(cls, text: str | None) -> Form:
        """Read ``field=value,...``."""
        return NamedConventions("form", {"": cls()}).resolve(f",{text}" if text else "")

    def quantization(self, index: int, count: int) -> tuple[float, float]:
        """Return the scale and zero point of one of ``count`` outputs."""
        try:
            scale, zero_point = (
                float(np.broadcast_to(text.split("/"), count)[index])
                for text in (self.scale, self.zero_point)
            )
        except ValueError:
            raise InputError(
                "outputs of whole numbers need --form scale=S,zero_point=Z, with one of each or "
                f"{count} parted by /; raw ones also dtype=int8 or uint8"
            ) from None
        return scale, zero_point


def to_corners(boxes: Array, form: BoxForm) -> Array:
    """Turn ``[N, 4]`` boxes of that form into x1, y1, x2, y2."""
    if form == "ltwh":
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    if form == "cxcywh":
        return cxcywh_to_xyxy(boxes)
    return boxes[:, [1, 0, 3, 2]] if form == "yxyx" else boxes
