"""The result of an evaluation, which ``npyolox eval`` prints and `npyolox.evaluate` returns."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from npyolox._base.arrays import Array
from npyolox.detections import Detections
from npyolox.validate.evaluate.scoring import Threshold


@dataclass
class PhotoErrors:
    """The outcome for one photo, at the confidence threshold with the best overall F1 score.

    Attributes:
        source: The photo's path.
        hits: The detections that found an object.
        missed: The annotated objects that no detection found. Their confidence is NaN.
        false_alarms: The detections that found no object.
    """

    source: str
    hits: Detections
    missed: Detections
    false_alarms: Detections


@dataclass
class Evaluation:
    """Average precision (AP) in percent, what was scored, and the best confidence thresholds.

    Attributes:
        labels: The file, or the folder of files, that the ground truth was read from.
        label_format: ``COCO``, ``YOLO`` or ``Pascal VOC``.
        split: The part of the data set that was scored, such as ``val``, if it has such parts.
        class_pairing: How the model's classes were paired with the annotated classes, in words.
        images: The number of photos that were scored.
        boxes: The number of annotated objects that the model had to find.
        overall: The means over all classes: ``AP``, ``AP50``, ``AP75``, ``AP_small``,
            ``AP_medium`` and ``AP_large``. ``None`` means that no such object was scored.
        per_class: A dict from each annotated class's name to its AP, or to ``None`` if the class
            was not scored.
        notes: Sentences that say what was left out, and what may distort the result.
        best: The confidence threshold with the best F1 score over all classes. Its fields are
            ``conf``, ``precision``, ``recall``, ``f1`` and ``instances``.
        classes: A dict from each scored class's name to the confidence threshold with the best F1
            score for that class. Each threshold has the same fields as ``best``.
        worst: A list of the photos with the most errors at ``best.conf``. Each entry has the fields
            ``source``, ``hits``, ``missed`` and ``false_alarms``.
        curves: For each class, the precision at IoU 0.5 for 101 recalls from 0 to 1.
        confusion: The confusion matrix at ``best.conf``, with a row for each annotated class and a
            column for each detected class, in the order of ``classes``. An extra last row counts
            the false alarms, and an extra last column counts the missed objects. A class without
            annotated objects has no column, so its false alarms are not in the matrix, although
            they lower ``best.precision``.
    """

    labels: str
    label_format: str
    split: str | None
    class_pairing: str
    images: int
    boxes: int  # This is the number of annotated objects.
    overall: dict[str, float | None]
    per_class: dict[str, float | None]  # This maps each class name to its AP.
    notes: list[str]
    best: Threshold  # This is the best threshold for all classes together.
    classes: dict[str, Threshold]  # This maps each class name to its best threshold.
    worst: list[PhotoErrors] = field(repr=False)  # These are the photos with the most errors.
    curves: dict[str, Array] = field(repr=False)
    confusion: Array = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what ``eval --json`` prints."""
        return {
            "labels": self.labels,
            "label_format": self.label_format,
            "split": self.split,
            "class_pairing": self.class_pairing,
            "images": self.images,
            "boxes": self.boxes,
            **self.overall,
            "per_class": self.per_class,
            "best": asdict(self.best),
            "classes": {name: asdict(threshold) for name, threshold in self.classes.items()},
            "worst": [
                {
                    "source": photo.source,
                    "missed": len(photo.missed),
                    "false_alarms": len(photo.false_alarms),
                }
                for photo in self.worst
            ],
            "notes": self.notes,
        }
