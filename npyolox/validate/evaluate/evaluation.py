"""Score a model or its results against annotations, and say what was scored."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, as_count
from npyolox._base.extras import import_optional
from npyolox._base.files import PathLike
from npyolox.conventions.class_names import Classes, get_class_ids, normalize_class_name
from npyolox.deploy.detector import Detector
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.io.annotations import Annotations
from npyolox.io.names import Names, read_name_lists
from npyolox.io.results.form import to_corners
from npyolox.io.sources import expand_source
from npyolox.validate.evaluate import scoring
from npyolox.validate.evaluate.predictions import Predictions, from_detector, from_file
from npyolox.validate.evaluate.scoring import Matches, Threshold
from npyolox.validate.evaluate.truth import narrow, read_annotations

_COCO_CAP = 100  # detections of one class in one photo
_CUT = 0.02  # results whose lowest score is above this have been through a threshold
# Which IoUs, and which sizes, each figure is the mean of.
_SUMMARY = {
    "AP": (slice(None), 0),
    "AP50": (slice(0, 1), 0),
    "AP75": (slice(5, 6), 0),
    "AP_small": (slice(None), 1),
    "AP_medium": (slice(None), 2),
    "AP_large": (slice(None), 3),
}


@dataclass
class PhotoErrors:
    """One photo at the best threshold. ``missed`` are annotated boxes, with no confidence."""

    source: str
    hits: Detections
    missed: Detections
    false_alarms: Detections


@dataclass
class Evaluation:
    """Average precision in percent, and what helps to choose a threshold.

    Attributes:
        images, boxes: How many were scored.
        overall, per_class: AP. ``None`` means that no such object was scored.
        best: The one confidence with the best F1 over all classes: its ``conf``, ``precision``,
            ``recall``, ``f1`` and ``instances``.
        classes: The same for each class that was scored.
        worst: The photos with the most errors at ``best.conf``: each one's ``source``, ``hits``,
            ``missed`` and ``false_alarms``.
        curves: For each class, its precision at IoU 0.5 for 101 recalls from 0 to 1.
        confusion: Counts at ``best.conf``, by annotated and then by detected class, in the order
            of ``classes``. The last row and column are background.
    """

    images: int
    overall: dict[str, float | None]
    per_class: dict[str, float | None]
    notes: list[str]
    boxes: int
    best: Threshold
    classes: dict[str, Threshold]
    worst: list[PhotoErrors] = field(repr=False)
    curves: dict[str, Array] = field(repr=False)
    confusion: Array = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return what ``eval --json`` prints."""
        return {
            "images": self.images,
            "boxes": self.boxes,
            **self.overall,
            "per_class": self.per_class,
            "best": asdict(self.best),
            "classes": {name: asdict(own) for name, own in self.classes.items()},
            "worst": [
                {
                    "source": own.source,
                    "missed": len(own.missed),
                    "false_alarms": len(own.false_alarms),
                }
                for own in self.worst
            ],
            "notes": self.notes,
        }


def evaluate(
    images: PathLike,
    annotations: PathLike,
    scored: Detector | PathLike,
    names: Names | None = None,
    *,
    classes: Classes | None = None,
    worst: int = 10,
) -> Evaluation:
    """Measure COCO AP on the photos that are both in the folder and in the annotations.

    Args:
        images: A folder of photos.
        annotations: Their boxes: COCO JSON, or a YOLO data set's ``data.yaml`` or folder.
        scored: A `Detector`, best made with ``conf=0.001, iou=0.65``; or a results file or folder.
        names: The class names of a results file that has none, in any form that `Detector` takes.
        classes: Score only these: categories by name, or the model's classes by name or id.
        worst: How many of the worst photos to keep.
    """
    import_optional("hotcoco", "eval")
    worst, photos = as_count("worst", worst, minimum=0), expand_source(os.fspath(images))
    listed = read_annotations(annotations, photos)
    truth = narrow(listed, photos, annotations)
    if isinstance(scored, Detector):
        predictions = from_detector(scored, truth)
    else:
        predictions = from_file(
            scored, truth, listed, photos, [] if names is None else read_name_lists(names)
        )
    notes = [*truth.notes, *predictions.notes]

    labels = [category.name for category in truth.categories]
    everything = _detections(predictions)
    chosen, absent = _classes_to_score(truth, predictions, everything, classes, notes)
    places = np.full(len(labels) + 1, -1)  # the last is that of a class without a category
    # A class with no objects has no AP, but its detections are false alarms all the same.
    in_play = [*chosen, *absent]
    places[in_play] = range(len(in_play))
    boxes, detections = (_renumbered(own, places) for own in (truth.boxes, everything))
    if len(everything) and (lowest := everything[:, 4].min()) > _CUT:
        notes.append(
            f"No confidence is below {lowest:.2f}. Results that were cut at a threshold have a "
            "lower AP than those at 0.001, for which it is usually quoted."
        )
    del predictions, everything

    cap = _COCO_CAP
    if (most := _most_alike(boxes[boxes[:, 5] == 0, 6:])) > cap:
        cap = max(_most_alike(detections[:, 5:]), most)
        notes.append(f"A photo has {most} objects of one class, so COCO's cap of 100 was lifted.")
    precision = scoring.precision_table(boxes, detections, len(in_play), cap)
    matches = scoring.match(boxes, detections, len(in_play), cap)
    counted = boxes[boxes[:, 5] == 0, 7]
    best = scoring.best_threshold(detections[:, 4], matches.verdicts, len(counted))

    played_names = tuple(labels[index] for index in in_play)
    per_class: dict[str, float | None] = dict.fromkeys(labels)
    thresholds, curves = {}, {}
    for index, name in enumerate(played_names[: len(chosen)]):
        own, instances = detections[:, 6] == index, int((counted == index).sum())
        per_class[name], curves[name] = _mean(precision[:, :, index, 0]), precision[0, :, index, 0]
        thresholds[name] = scoring.best_threshold(
            detections[own, 4], matches.verdicts[own], instances
        )
    conf = 0 if best.conf is None else best.conf
    return Evaluation(
        len(truth.images),
        {name: _mean(precision[ious, :, :, size]) for name, (ious, size) in _SUMMARY.items()},
        per_class,
        notes,
        len(counted),
        best,
        thresholds,
        _worst_photos(truth, boxes, detections, matches, conf, played_names, worst),
        curves,
        scoring.confusion(boxes, detections, len(chosen), conf),
    )


def _detections(predictions: Predictions) -> Array:
    """Return ``[M, 7]`` left, top, width, height, confidence, image and category (or -1)."""
    table = np.concatenate(predictions.tables)
    images = np.repeat(np.arange(len(predictions.tables)), list(map(len, predictions.tables)))
    numbers, inverse = np.unique(table[:, 5], return_inverse=True)
    categories = np.array([predictions.categories.get(int(own), -1) for own in numbers])[inverse]
    sizes = (table[:, 2:4] - table[:, :2]).round(3)
    return np.column_stack([table[:, :2], sizes, table[:, 4], images, categories])


def _classes_to_score(
    truth: Annotations,
    predictions: Predictions,
    detections: Array,
    classes: Classes | None,
    notes: list[str],
) -> tuple[list[int], list[int]]:
    """Return the categories that were asked for and could be found: with objects, and without."""
    labels = [category.name for category in truth.categories]

    def listing(indices: set[int]) -> str:
        return ", ".join(labels[own] for own in sorted(indices)[:5]) + " and more" * (
            len(indices) > 5
        )

    wanted = set(np.unique(truth.boxes[truth.boxes[:, 5] == 0, 7]).astype(int).tolist())
    absent = set(np.unique(detections[:, 6]).astype(int).tolist()) - wanted - {-1}
    if classes is not None:
        asked = _asked(classes, labels, predictions)
        wanted, absent = wanted & asked, absent & asked
    if predictions.covered is not None:
        if lacking := wanted - set(predictions.by_class.values()):
            notes.append(
                f"The model lacks {len(lacking)} class(es), which were not scored: "
                f"{listing(lacking)}."
            )
        wanted &= predictions.covered
    elif len(detections) and (silent := wanted - set(np.unique(detections[:, 6]).tolist())):
        which = f"{len(silent)} of the {len(wanted)} annotated classes ({listing(silent)})"
        if classes is None and len(silent) > max(len(wanted) / 2, 1):
            raise InputError(
                f"the results hold nothing of {which}, and do not say whether the model has "
                "them; name its classes with --names, or those to score with --classes"
            )
        notes.append(f"The results hold nothing of {which}. They count as 0; see --classes.")
    if not wanted:
        raise InputError("none of the classes to score has an annotated object in these photos")
    return sorted(wanted), sorted(absent)


def _asked(classes: Classes, labels: list[str], predictions: Predictions) -> set[int]:
    """Return the categories that ``classes`` stand for."""
    named = {normalize_class_name(label) for label in labels if not label.isdecimal()}
    asked, count = set[int](), max(predictions.by_class, default=-1) + 1
    for own in [classes] if isinstance(classes, str | int) else classes:
        if normalize_class_name(str(own)) in named:
            asked |= {
                i
                for i, label in enumerate(labels)
                if normalize_class_name(label) == normalize_class_name(str(own))
            }
        else:
            ids = get_class_ids(own, predictions.names or (), count)
            asked |= {predictions.by_class.get(class_id, -1) for class_id in ids}
    return asked


def _renumbered(rows: Array, places: Array) -> Array:
    """Return the rows whose category, in the last column, is scored; with its place among those."""
    own = places[rows[:, -1].astype(np.intp)]
    kept = rows[own >= 0]
    kept[:, -1] = own[own >= 0]
    return kept


def _most_alike(pairs: Array) -> int:
    """Return the most rows of ``[N, 2]`` that share an image and a category."""
    keys = pairs[:, 0] * (pairs[:, 1].max(initial=0) + 1) + pairs[:, 1]
    return int(np.unique(keys, return_counts=True)[1].max(initial=0))


def _mean(precision: Array) -> float | None:
    known = precision[precision >= 0]
    return round(100 * float(known.mean()), 3) if known.size else None


def _worst_photos(
    truth: Annotations,
    boxes: Array,
    detections: Array,
    matches: Matches,
    conf: float,
    names: tuple[str, ...],
    count: int,
) -> list[PhotoErrors]:
    confident = detections[:, 4] >= conf
    hits, false_alarms = (detections[confident & (matches.verdicts == own)] for own in (1, 0))
    missed = boxes[(matches.found_at < conf) & (boxes[:, 5] == 0)][:, [0, 1, 2, 3, 4, 6, 7]]
    missed[:, 4] = np.nan
    errors = np.bincount(np.r_[missed[:, 5], false_alarms[:, 5]].astype(np.intp))

    def of_photo(rows: Array, index: int) -> Detections:
        own = rows[rows[:, 5] == index]
        found = Detections.from_table(np.c_[to_corners(own[:, :4], "ltwh"), own[:, [4, 6]]])
        found.names, found.image_shape = names, truth.images[index].shape
        return found

    return [
        PhotoErrors(
            truth.images[index].name,
            *(of_photo(own, index) for own in (hits, missed, false_alarms)),
        )
        for index in np.argsort(-errors, kind="stable")[:count].tolist()
        if errors[index]
    ]
