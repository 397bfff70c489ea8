"""The result type."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox._base.extras import import_optional
from npyolox.conventions.class_names import MAX_CLASSES
from npyolox.errors import InputError

if TYPE_CHECKING:
    from npyolox.photos.images import ImageLike

RECORD_VERSION = 1
COLUMNS = ("xyxy", "confidence", "class_id", "objectness", "anchor_index")
_SHOWN = 100  # rows of a notebook's table


class Detection(NamedTuple):
    """One object, in Python's own types. ``box`` is x1, y1, x2, y2 in pixels."""

    box: tuple[float, float, float, float]
    confidence: float
    class_id: int
    class_name: str


@dataclass(eq=False, repr=False)
class Detections:
    """The objects in one image, best first, as parallel arrays.

    ``len(found)`` counts them, and ``found[index]`` takes a mask, indices, a slice or a number.

    Attributes:
        xyxy: ``[N, 4]`` corners x1, y1, x2, y2, in pixels.
        confidence: ``[N]`` objectness x class probability.
        class_id: ``[N]`` integers from 0.
        objectness: ``[N]`` the probability that the anchor holds an object.
        anchor_index: ``[N]`` the anchor that led each group: finest level first, row by row.
        names: The model's class names, if it has any.
        image_shape: The upright photo's (height, width), if the boxes are in its pixels.
        source: The file that the image came from.
        frame: For video, the frame's index from 0.
        timestamp: For video, the seconds since the first frame.
        time: For a live source, when the frame was decoded, in UTC.
        dropped: For a live source, the frames that were passed over since the last result.
        pixels: The uint8 RGB ``[H, W, 3]`` image, if `Detector.stream` was asked for it.
        pages: How many pages or frames the photo's file has. Only the first is read.
    """

    xyxy: Array
    confidence: Array
    class_id: Array
    objectness: Array
    anchor_index: Array
    names: tuple[str, ...] | None = None
    image_shape: Shape | None = None
    source: str | None = None
    frame: int | None = None
    timestamp: float | None = None
    pages: int = 1
    time: datetime | None = None
    dropped: int = 0
    pixels: Array | None = None

    @property
    def class_name(self) -> Array:
        """``[N]`` strings: each class's name, or its number if it has none."""
        names = self.names or ()
        ids = self.class_id.tolist()
        return np.array([names[i] if 0 <= i < len(names) else str(i) for i in ids], dtype=str)

    def summary(self) -> str:
        """Count the objects in one line, such as ``2 person, 1 dog``."""
        counts = Counter(self.class_name.tolist()).most_common()
        between = " " if self.names else " of class "
        return ", ".join(f"{count}{between}{name}" for name, count in counts) or "no detections"

    def tolist(self) -> list[Detection]:
        """Return a ``(box, confidence, class_id, class_name)`` for each object."""
        boxes = map(tuple, self.xyxy.tolist())
        columns = self.confidence.tolist(), self.class_id.tolist(), self.class_name.tolist()
        return list(map(Detection, boxes, *columns))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSONL record: plain data, with boxes to 0.001 px and scores to 7 places."""
        height, width = self.image_shape or (None, None)
        record: dict[str, Any] = {"version": RECORD_VERSION, "source": self.source}
        if self.frame is not None:
            record.update(frame=self.frame, timestamp=round(self.timestamp or 0.0, 6))
        if self.time:
            record.update(time=self.time.isoformat(timespec="milliseconds"), dropped=self.dropped)
        columns = (
            self.xyxy.astype(np.float64).round(3).tolist(),
            self.confidence.astype(np.float64).round(7).tolist(),
            self.class_id.tolist(),
            self.class_name.tolist(),
        )
        detections = [
            {"box": box, "confidence": confidence, "class_id": class_id, "class_name": name}
            for box, confidence, class_id, name in zip(*columns, strict=True)
        ]
        return {**record, "width": width, "height": height, "detections": detections}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Detections:
        """The reverse of `to_dict`. Objectness and anchors, which it lacks, are NaN and -1."""
        try:
            if record.get("version", RECORD_VERSION) > RECORD_VERSION:
                raise ValueError(f"it has format version {record['version']}; upgrade npyolox")
            rows = record["detections"]
            table = [[*row["box"], row["confidence"], row["class_id"]] for row in rows]
            found = cls.from_table(np.array(table, np.float64).reshape(len(rows), 6))
            named = {row["class_id"]: row.get("class_name") for row in rows}
            if not 0 <= min(named, default=0) <= max(named, default=0) <= MAX_CLASSES:
                raise ValueError(f"a class id is outside 0 to {MAX_CLASSES}")
            if any(name not in (None, str(index)) for index, name in named.items()):
                found.names = tuple(named.get(i) or str(i) for i in range(max(named) + 1))
            if record.get("height") is not None:
                found.image_shape = record["height"], record["width"]
            if "time" in record:
                found.time, found.dropped = (
                    datetime.fromisoformat(record["time"]),
                    record["dropped"],
                )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            what = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"not a record of detections ({what})") from error
        for name in "source", "frame", "timestamp":
            setattr(found, name, record.get(name))
        return found

    @classmethod
    def from_table(cls, table: Array) -> Detections:
        """Wrap ``[N, 6]`` rows of x1, y1, x2, y2, confidence, class id."""
        unknown = np.full(len(table), np.nan), np.full(len(table), -1)
        return cls(table[:, :4], table[:, 4], table[:, 5].astype(np.intp), *unknown)

    def to_rows(self) -> list[dict[str, Any]]:
        """Return a flat dict for each object, with the CSV's columns, for ``pandas.DataFrame``."""
        timing: dict[str, object] = (
            {} if self.frame is None else {"frame": self.frame, "timestamp": self.timestamp}
        )
        timing |= {"time": self.time} if self.time else {}
        columns = ("source", "x1", "y1", "x2", "y2", *Detection._fields[1:])
        return [
            dict(zip(columns, (self.source, *box, *rest), strict=True), **timing)
            for box, *rest in self.tolist()
        ]

    def to_supervision(self) -> Any:
        """Return a copy as ``supervision.Detections``."""
        return import_optional("supervision", "supervision").Detections(
            xyxy=self.xyxy.copy(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.copy(),
            data={"class_name": self.class_name},
        )

    def crops(self, image: ImageLike, channels: str = "rgb") -> list[Array]:
        """Cut each box out of its photo, as uint8 RGB ``[h, w, 3]`` of at least one pixel."""
        from npyolox.photos.images import load_image  # Pillow is needed only here

        pixels = load_image(image, channels)
        if self.image_shape not in (None, pixels.shape[:2]):
            raise InputError(f"the boxes are of a {self.image_shape} photo, not {pixels.shape[:2]}")
        size, corners = np.array(pixels.shape[1::-1]), np.nan_to_num(self.xyxy)
        starts = np.floor(corners[:, :2]).clip(0, size - 1).astype(int)
        stops = np.ceil(corners[:, 2:]).clip(starts + 1, size).astype(int)
        return [pixels[y1:y2, x1:x2].copy() for x1, y1, x2, y2 in np.hstack([starts, stops])]

    def _repr_html_(self) -> str:
        head = "".join(
            f"<th>{name}</th>" for name in ("class", "confidence", "x1", "y1", "x2", "y2")
        )
        rows = (
            f"<tr><td>{html.escape(name)}</td><td>{confidence:.2f}</td>"
            f"{''.join(f'<td>{value:.1f}</td>' for value in box)}</tr>"
            for box, confidence, _, name in self[:_SHOWN].tolist()
        )
        caption = html.escape(self.summary()) + f" (the best {_SHOWN})" * (len(self) > _SHOWN)
        return f"<table><caption>{caption}</caption><tr>{head}</tr>{''.join(rows)}</table>"

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: Any) -> Detections:
        rows = np.atleast_1d(np.arange(len(self))[index])
        return replace(self, **{name: getattr(self, name)[rows] for name in COLUMNS})

    def __iter__(self) -> Iterator[Detections]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<Detections: {self.summary()}>"

    def __str__(self) -> str:
        names = self.class_name.tolist()
        width = max(map(len, names), default=0)
        lines = [
            f"  {name:<{width}}  {confidence:.2f}  [{', '.join(f'{v:6.1f}' for v in box)}]"
            for name, confidence, box in zip(names, self.confidence, self.xyxy, strict=True)
        ]
        return "\n".join([self.summary(), *lines])
