"""Layouts: how an export arranges what the heads predict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from npyolox._base.arrays import as_count
from npyolox.conventions.named import NamedConventions, check_choices

Arrangement = Literal["nchw", "nhwc", "flat", "scrambled", "final"]
BoxCoding = Literal["offsets", "cxcywh", "xyxy", "normalized"]
Order = Literal[
    "box-objectness-class",
    "class-box-objectness",
    "box-class-objectness",
    "class-objectness-box",
    "objectness-box-class",
    "objectness-class-box",
]


@dataclass(frozen=True)
class Layout:
    """One way to arrange a model's outputs. Maps may come in any order of levels.

    Attributes:
        arrangement: Maps ``[B, K, h, w]`` or ``[B, h, w, K]``; ``flat`` rows ``[B, A, K]``;
            ``scrambled``, which declares flat rows but holds ``[K, h, w]`` maps end to end; or
            the ``final`` detections of a model with its own NMS.
        order: The order of a level's channels, or of its maps if it is split.
        split: Whether box, objectness and class are separate maps.
        activated: Whether the sigmoid has been applied.
        boxes: Raw ``offsets``; ``cxcywh`` or ``xyxy`` in input pixels; or cxcywh ``normalized``
            by the input's size.
        finest_stride: The first level's stride in flat rows. Each further level doubles it.
        root: Whether a score is the square root of objectness x class, as PaddleDetection's is.
        columns: What final detections hold, output by output: ``:`` parts columns, ``/`` parts
            outputs, and ``-`` is not read.
    """

    arrangement: Arrangement = "nchw"
    order: Order = "box-objectness-class"
    split: bool = False
    activated: bool = False
    boxes: BoxCoding = "offsets"
    finest_stride: int = 8
    root: bool = False
    columns: str = ""

    def __post_init__(self) -> None:
        check_choices(self)
        as_count("finest_stride", self.finest_stride)

    @property
    def is_raw_heads(self) -> bool:
        """Whether the outputs are the last convolutions' own maps."""
        return self == Layout(root=self.root)

    def product(self, score: float) -> float:
        """Return the objectness x class that gives this score."""
        return score**2 if self.root else score


def final_layout(columns: str) -> Layout:
    """Return the layout of detections that have been through NMS."""
    return Layout("final", activated=True, boxes="xyxy", columns=columns)


LAYOUTS = NamedConventions(
    "layout",
    {
        "heads": Layout(),
        "megvii": Layout("flat", activated=True),
        "decoded": Layout("flat", activated=True, boxes="cxcywh"),
        "flat-logits": Layout("flat"),
        "rknn": Layout(activated=True),
        "vitis": Layout("nhwc"),
        "mmyolo": Layout(order="class-box-objectness"),
        "mmdet": Layout(order="class-box-objectness", split=True),
        "hailo": Layout("nhwc", split=True, activated=True),
        "scrambled": Layout("scrambled"),
        "mmdeploy": final_layout("x1:y1:x2:y2:score/class"),
        "pinto": final_layout("-:class:score:x1:y1:x2:y2"),
        "ti": final_layout("x1:y1:x2:y2:score:class"),
        "mmyolo-nms": final_layout("-/x1:y1:x2:y2/score/class"),
        "paddle": final_layout("class:score:x1:y1:x2:y2/-"),
    },
)
