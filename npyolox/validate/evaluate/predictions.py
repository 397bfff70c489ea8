"""What is scored: a model's detections or a file's, paired with the annotations."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox._base.files import PathLike
from npyolox.conventions.class_names import COCO_NAMES, MAX_CLASSES
from npyolox.deploy.detector import Detector
from npyolox.errors import InputError
from npyolox.io.annotations import Annotations
from npyolox.io.names import NameLists
from npyolox.io.output_names import output_stems
from npyolox.io.pairing import pair_names
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.readers import Results, read_results
from npyolox.io.results.run_files import SHARD_TAG, RunFiles, complete_json_lines
from npyolox.validate.evaluate import pairing
from npyolox.validate.evaluate.pairing import Pairing


class Predictions(NamedTuple):
    """Detections, and what their classes mean.

    Attributes:
        tables: For each image, ``[n, 6]`` x1, y1, x2, y2, confidence, class.
        categories: The category of each number in the tables' last column.
        by_class: The category of each of the model's classes. For COCO results, those differ.
        names: Those of the model's classes.
        covered: The categories that could have been found, by index; ``None`` if a file hides it.
    """

    tables: list[Array]
    categories: Pairing
    by_class: Pairing
    names: Sequence[str] | None
    covered: set[int] | None
    notes: list[str]


def from_detector(detector: Detector, truth: Annotations) -> Predictions:
    """Run a model on the photos."""
    results = detector.stream([image.name for image in truth.images])
    # Rounded as in a results file, so that both give the same figures.
    tables = [
        np.c_[own.xyxy.astype(float).round(3), own.confidence.astype(float).round(7), own.class_id]
        for own in results
    ]
    info, wanted = detector.info, detector.pipeline.classes
    count = len(info.names) if info.names else info.num_classes
    categories = _pair_classes(truth, tables, dict(enumerate(info.names or ())), count)
    covered = {categories.get(own, -1) for own in (categories if wanted is None else wanted)}
    return Predictions(tables, categories, categories, info.names, covered, [])


def from_file(
    path: PathLike, truth: Annotations, listed: Annotations, photos: list[str], lent: NameLists
) -> Predictions:
    """Read results.

    Args:
        listed, photos: All the annotations, and all the photos in the folder.
        lent: The readings of the class names that the user gave, if any.
    """
    _refuse_a_part(Path(path))
    settings = _settings_of_run(Path(path))
    names = lent[0] if lent else settings.get("names")
    results = read_results(path, class_names=names)
    if results.format == "coco":
        keys = _pair_image_ids(results, truth, listed, photos)
    else:
        keys = results.image_keys_for(photos, CocoIds({}, None))
        if None in results.rows and len(truth.images) == 1:
            results.rows[truth.images[0].name] = results.rows.pop(None)
            keys = {truth.images[0].name: truth.images[0].name}
    tables = _tables(results, truth, keys)
    notes = _check_coverage(results, truth, keys, Path(path))

    if results.format == "coco":
        categories = _pair_category_ids(
            results, truth, tables, lent or ([tuple(names)] if names else [])
        )
        # Ids rise with the classes, unless the annotations have others than the model.
        by_class = dict(enumerate(categories[own] for own in sorted(categories)))
        if names and len(names) != len(by_class):
            named = pairing.by_names(truth, dict(enumerate(names)))
            by_class = named if max(named.values()) >= 0 else by_class
    else:
        if any(((own[:, 5] < 0) | (own[:, 5] > MAX_CLASSES)).any() for own in tables):
            raise InputError(f"{path}: a class id is outside 0 to {MAX_CLASSES}")
        names = _reading_that_fits(lent, truth, tables, path) if lent else names
        own = {number: name for number, name in results.class_names.items() if name != str(number)}
        if own and own.items() <= dict(enumerate(COCO_NAMES)).items():
            own = dict(enumerate(COCO_NAMES))
        given, count = (dict(enumerate(names)), len(names)) if names else (own, None)
        by_class = categories = _pair_classes(truth, tables, given, count)
    covered = {by_class.get(own, -1) for own in settings.get("classes") or by_class}
    return Predictions(tables, categories, by_class, names, covered if names else None, notes)


def _reading_that_fits(
    lent: NameLists, truth: Annotations, tables: list[Array], path: PathLike
) -> Sequence[str]:
    """Names from another file may be another model's, or start with Roboflow's dummy."""
    highest = max(int(table[:, 5].max(initial=0)) for table in tables)
    if not (possible := [names for names in lent if highest < len(names)]):
        raise InputError(
            f"{path}: it has the class id {highest}, but {len(lent[0])} names were given"
        )
    pairings = [pairing.by_names(truth, dict(enumerate(names))) for names in possible]
    if max(pairings[0].values()) < 0:  # they name no category, so they only count the classes
        return possible[0]
    pairings = [pairing.renamed(truth, tables, own) for own in pairings]
    refusal = f"{path}: its boxes show that its classes do not have the given names, in that order"
    return possible[pairings.index(pairing.choose(truth, tables, pairings, refusal))]


def _pair_classes(
    truth: Annotations, tables: list[Array], names: dict[int, str], count: int | None
) -> Pairing:
    named, numbered = pairing.by_names(truth, names), pairing.are_numbered(truth)
    if max(named.values(), default=-1) >= 0 and not numbered:
        return pairing.renamed(truth, tables, named)
    if numbered:  # a YOLO data set without names may stop short of the model's last classes
        pairings = [{**dict.fromkeys(range(count or MAX_CLASSES), -1), **pairing.by_ids(truth)}]
        advice = "the labels have no names, so give their data.yaml, or put a classes.txt there"
    else:
        pairings = pairing.by_rank(truth, count)
        pairings += pairing.as_coco(truth, False) if not names and count in (None, 80) else []
        pairings += [pairing.by_ids(truth)] if count is None else []
        advice = "give --names with the categories' names in training order"
    return pairing.choose(
        truth,
        tables,
        pairings,
        f"cannot match {f'the {count} class(es)' if count else 'the classes of the results'} to "
        f"the {len(truth.categories)} of the annotations, by name or by their boxes; {advice}",
    )


def _pair_category_ids(
    results: Results, truth: Annotations, tables: list[Array], readings: NameLists
) -> Pairing:
    """COCO results should hold the annotations' ids, but may hold COCO's own, or class numbers."""
    usual = pairing.by_ids(truth)
    coco = pairing.as_coco(truth, True)
    if coco and usual.items() <= coco[0].items():  # the annotations cover some of COCO's classes
        usual = coco[0]
    named = [
        pairing.by_names(truth, dict(enumerate(names, first)))
        for names in readings
        for first in (0, 1)
    ]
    strange = {int(own) for table in tables for own in set(table[:, 5].tolist())} - usual.keys()
    what = (
        f"category_id {min(strange)} is not in the annotations"
        if strange
        else "the boxes show that its category ids are not those of the annotations"
    )
    return pairing.choose(
        truth,
        tables,
        [usual, *coco, *named, *pairing.by_rank(truth), *pairing.as_coco(truth, False)],
        f"{results.path}: {what}; give --names, or write results with `npyolox detect --format "
        "coco --annotations FILE`",
    )


def _pair_image_ids(
    results: Results, truth: Annotations, listed: Annotations, photos: list[str]
) -> dict[str, str]:
    """An image id is the annotations', or else the file's stem. The boxes show which."""
    stems = output_stems(photos)
    numbers = {path: str(int(own)) if own.isdecimal() else own for path, own in stems.items()}
    theirs = {image.name: str(image.id) for image in truth.images}
    known = {str(image.id) for image in listed.images}
    readings = [
        {image.name: own[image.name] for image in truth.images if own[image.name] in results.rows}
        for own, ids in ((theirs, known), (numbers, numbers.values()), (stems, stems.values()))
        if results.rows.keys() <= set(ids)
    ]
    advice = "write results with `npyolox detect --format coco --annotations FILE`"
    if not readings:
        strange = min(map(str, results.rows.keys() - known))
        raise InputError(f"{results.path}: image_id {strange} is not in the annotations; {advice}")
    readings = [own for index, own in enumerate(readings) if own not in readings[:index]]
    tables = [_tables(results, truth, keys) for keys in readings]
    hits = [len(pairing.located(truth, own)) for own in tables]
    best, (*_, second, most) = hits.index(max(hits)), sorted([0, *hits])
    if second and most < 2 * second:
        raise InputError(
            f"{results.path}: cannot tell whether its image ids are those of the annotations or "
            f"the photos' own numbers; {advice}"
        )
    # With the wrong photos, boxes still hit something now and then: as often as with any others.
    chance = len(pairing.located(truth, [*tables[best][1:], tables[best][0]]))
    sure = sum(int((table[:, 4] >= 0.5).sum()) for table in tables[best][:300])
    if len(truth.images) > 4 and most <= 2 * chance + 1 and sure >= max(20, 4 * most):
        raise InputError(
            f"{results.path}: its boxes do not lie on the objects of the photos that its image "
            f"ids name; if the ids are the fault, {advice}"
        )
    return readings[best]


def _tables(results: Results, truth: Annotations, keys: dict[str, str]) -> list[Array]:
    """Return each image's rows in its pixels, or refuse rows that would mislead."""
    tables, plain = [], CocoIds({}, None)
    for image in truth.images:
        if (key := keys.get(image.name)) is None or image.shape is None:
            tables.append(np.empty((0, 6)))
            continue
        if results.image_shapes.get(key, image.shape) != image.shape:
            raise InputError(
                f"{results.path}: its boxes are of a {results.image_shapes[key]} photo, but "
                f"{image.name} is {image.shape}"
            )
        table = results.rows[key]
        if not np.isfinite(table).all():
            raise InputError(f"{results.path}: it holds NaN or infinite values for {image.name}")
        if results.format == "yolo":
            table = np.c_[results.detections(key, image.shape, plain).xyxy, table[:, 4:]]
        # Equal scores are rare and cheap to find, so whole rows are seldom compared.
        if 0 < 2 * len(np.unique(table[:, 4])) <= len(table) >= 2 * len(np.unique(table, axis=0)):
            raise InputError(
                f"{results.path}: it has every box of {image.name} twice; were two runs joined?"
            )
        tables.append(table)
    return tables


def _check_coverage(
    results: Results, truth: Annotations, keys: dict[str, str], path: Path
) -> list[str]:
    """Refuse results that have not been through every photo, where that shows."""
    photos = [image.name for image in truth.images]
    absent = [photo for photo in photos if photo not in keys]
    if results.rows and len(absent) == len(photos):
        raise InputError(f"{path}: it names none of the annotated photos")
    # These formats list a photo even if nothing was found in it.
    shows = results.format == "jsonl" or any(not len(rows) for rows in results.rows.values())
    if absent and (runs := _runs_of(path)):
        journals = (run.finished_journal(run.read_manifest()["settings"]["format"]) for run in runs)
        done = pair_names(
            photos, [row["source"] for own in journals for _, row in complete_json_lines(own)]
        )
        absent, shows = [photo for photo in absent if photo not in done], True
    if absent and shows:
        raise InputError(
            f"{path}: it lacks {len(absent)} of the {len(photos)} annotated photos, such as "
            f"{absent[0]}; detect in them too, or give a folder with only the others"
        )
    if absent:
        return [f"{len(absent)} photo(s) have no rows in the results, so their objects are misses."]
    return []


def _refuse_a_part(path: Path) -> None:
    if path.is_file() and path.name.endswith(".partial.jsonl"):
        raise InputError(f"{path}: its run is unfinished; complete it with --resume")
    if path.is_file() and path.name.startswith("detections") and SHARD_TAG.search(path.name):
        raise InputError(f"{path} is one shard of a run; give the folder that holds them all")
    if path.is_file() and path.name.startswith("annotations") and RunFiles.all_in(path.parent):
        raise InputError(f"{path} is a data set; to score the run that wrote it, give its folder")
    if _runs_of(path) and any(path.parent.glob("detections*.partial.jsonl")):
        raise InputError(f"{path}: its run is unfinished; complete it with --resume")


def _runs_of(path: Path) -> list[RunFiles]:
    """Return the runs that wrote a folder, or one of its results."""
    ours = path.name in ("labels", "detections.jsonl", "detections.json", "detections.csv")
    return RunFiles.all_in(path.parent if ours else path) if os.path.exists(path) else []


def _settings_of_run(path: Path) -> dict[str, Any]:
    return next((run.read_manifest()["settings"] for run in _runs_of(path)), {})
