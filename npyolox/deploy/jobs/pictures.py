"""The pictures that a job makes of a photo, on the worker that has its pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from npyolox._base.arrays import Array
from npyolox.deploy.jobs.plan import crop_suffix, picture_suffix
from npyolox.detections import Detections
from npyolox.errors import ImageError
from npyolox.photos.images import name_image_in_errors, to_pillow


class Result(NamedTuple):
    """A photo's detections and its encoded pictures, or the reason why there are none."""

    found: Detections
    picture: bytes | None = None
    crops: tuple[bytes, ...] = ()
    error: ImageError | None = None


@dataclass(frozen=True)
class Pictures:
    """Makes a `Result` of pixels and detections. ``style`` holds options of `draw_boxes`."""

    draw: bool
    crops: bool
    style: dict[str, Any]

    def __call__(self, pixels: Array, found: Detections) -> Result:
        from npyolox.render.boxes import draw_boxes
        from npyolox.render.encoding import encode_picture

        source, picture = found.source or "", None
        try:
            with name_image_in_errors(source):
                cut = map(to_pillow, found.crops(pixels)) if self.crops else ()
                crops = tuple(encode_picture(own, "a crop" + crop_suffix(source)) for own in cut)
                if self.draw and found.frame is None:  # a video is drawn at the end
                    drawn = draw_boxes(pixels, found, **self.style)
                    picture = encode_picture(drawn, "its picture" + picture_suffix(source))
        except ImageError as error:
            return Result(found, error=ImageError(str(error)))  # a traceback would hold the photo
        return Result(found, picture, crops)
