"""Read the detections to score from a results file, or from the output folder of a run.

A *run* is one execution of ``npyolox detect -o FOLDER``. Its folder records the run's settings,
which supply what a bare results file leaves open, such as the model's class names. A run may be
divided into *shards*, each of which processes some of the photos.

``results.rows`` holds an array of detections under each *key*, which is the name or the id that the
file uses for a photo. ``name_lists`` are the possible lists of the model's class names, with the
most likely first. There can be two, because some files of names can be read in two ways.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.class_names import COCO_NAMES, MAX_CLASSES
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import Annotations
from npyolox.io.datasets.class_pairing import ClassMap, ModelClasses, pair_classes
from npyolox.io.names import NameLists, Names, read_name_lists
from npyolox.io.pairing import pair_names
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.readers import Results, read_results
from npyolox.io.results.rows import BOX_COLUMNS, CLASS_ID_COLUMN, CONFIDENCE_COLUMN, ROW_LENGTH
from npyolox.io.results.run_files import SHARD_TAG, RunFiles, complete_json_lines
from npyolox.validate.evaluate import coco_results
from npyolox.validate.evaluate.coco_results import ID_REMEDY, IdScheme
from npyolox.validate.evaluate.consistency import are_on_wrong_photos, check_class_pairing
from npyolox.validate.evaluate.predictions import Predictions

# The names of the results that a run writes into its folder.
_RUN_RESULT_NAMES = ("labels", "detections.jsonl", "detections.json", "detections.csv")

# Two methods of `Results` take a `CocoIds`, but use it only for COCO results. This empty one is
# passed for the other formats.
_NO_COCO_IDS = CocoIds({}, None)


class _ResultRows(NamedTuple):
    """Results that have been matched with the scored photos.

    Attributes:
        rows_by_image: For each scored photo, ``[N, 6]`` x1, y1, x2, y2, confidence and class id.
        model_classes: What the class ids mean.
        is_class_list_complete: Whether ``model_classes`` lists all classes of the model, including
            those that were never detected.
        notes: Sentences for the user about the results.
    """

    rows_by_image: list[Array]
    model_classes: ModelClasses
    is_class_list_complete: bool
    notes: list[str]


def read_saved_results(
    path: Path,
    truth: Annotations,
    given_photos: list[str] | None,
    names: Names | None,
    class_map: ClassMap | None,
    id_scheme: IdScheme | None,
) -> Predictions:
    """Read results, and match their photos and classes with those of the ground truth.

    Args:
        given_photos: The photos that the user gave, which may include photos that are not scored.
        names: The model's class names, if the user gave them.
        class_map: The user's pairs of categories and classes.
        id_scheme: What the ids of COCO results mean, if the user has said so.
    """
    _refuse_incomplete_results(path)
    runs = _find_runs(path)
    run_settings: dict[str, Any] = runs[0].read_manifest()["settings"] if runs else {}
    name_lists: NameLists = []
    if names is not None:
        name_lists = read_name_lists(names)
    elif run_settings.get("names"):
        name_lists = [tuple(run_settings["names"])]
    results = read_results(path, class_names=name_lists[0] if name_lists else None)

    # Photos that the user gave are matched with the results even if they are not scored. Otherwise
    # the results of train/1.jpg could be taken for those of val/1.jpg.
    photos = [image.name for image in truth.images]
    if given_photos and set(photos) <= set(given_photos):
        photos = given_photos

    if results.format == "coco":
        if runs and id_scheme is None:  # The run recorded whether it was given --annotations.
            id_scheme = "annotations" if run_settings.get("annotations") else "model"
        result_rows = _match_coco_results(results, truth, photos, name_lists, id_scheme, runs)
    elif id_scheme:
        raise InputError(f"--ids applies to COCO results, which {path} is not; leave --ids out")
    else:
        result_rows = _match_results_by_path(results, truth, photos, name_lists, runs)
    rows_by_image, model_classes, is_class_list_complete, notes = result_rows

    pairing = pair_classes(model_classes, truth, class_map)
    # The pairing is checked only where it rests on an assumption: on COCO ids that no run folder
    # explains, on the order of the classes, or on names that are not stored with the results.
    if not class_map:
        if results.format == "coco" and not runs:
            check_class_pairing(truth, rows_by_image, model_classes, pairing, ID_REMEDY)
        elif pairing.is_by_order or names is not None:
            check_class_pairing(truth, rows_by_image, model_classes, pairing)

    searched_classes = None
    if is_class_list_complete:
        searched_classes = run_settings.get("classes") or range(model_classes.class_count)
    return Predictions(rows_by_image, model_classes, pairing, searched_classes, notes)


def _match_results_by_path(
    results: Results,
    truth: Annotations,
    photos: list[str],
    name_lists: NameLists,
    runs: list[RunFiles],
) -> _ResultRows:
    """Match results that refer to photos by path and to classes by class id."""
    key_by_photo = results.image_keys_for(photos, _NO_COCO_IDS)
    if None in results.rows and len(truth.images) == 1:
        # Rows that name no photo can only belong to the single photo.
        only_photo = truth.images[0].name
        results.rows[only_photo] = results.rows.pop(None)
        key_by_photo = {only_photo: only_photo}
    rows_by_image = _collect_rows(results, truth, key_by_photo)
    notes = _check_all_photos_were_processed(results, truth, key_by_photo, runs)
    model_classes = _infer_model_classes(results, truth, rows_by_image, name_lists)
    return _ResultRows(rows_by_image, model_classes, bool(name_lists), notes)


def _match_coco_results(
    results: Results,
    truth: Annotations,
    photos: list[str],
    name_lists: NameLists,
    id_scheme: IdScheme | None,
    runs: list[RunFiles],
) -> _ResultRows:
    """Match results that refer to photos by image id and to classes by category id."""
    id_scheme = id_scheme or coco_results.infer_id_scheme(results, truth, photos)
    key_by_photo = coco_results.find_image_ids(results, truth, photos, id_scheme)
    rows_by_image = _collect_rows(results, truth, key_by_photo)
    notes = _check_all_photos_were_processed(results, truth, key_by_photo, runs)
    if are_on_wrong_photos(truth, rows_by_image):
        raise InputError(
            f"{results.path}: its boxes do not lie on the objects of the photos that its image "
            f"ids name; {ID_REMEDY}"
        )

    model_names = name_lists[0] if name_lists else None
    if id_scheme == "annotations":
        rows_by_image, has_model_ids = coco_results.convert_annotation_ids(
            rows_by_image, truth, model_names, results.path
        )
        names = model_names if has_model_ids and model_names else truth.category_names
        model_classes = ModelClasses(dict(enumerate(names)), len(names))
        return _ResultRows(rows_by_image, model_classes, has_model_ids, notes)

    # In the "model" scheme, a model with 80 classes writes COCO's category ids, and any other model
    # writes its class ids. Names are needed to tell which it was. A run folder is enough too: a run
    # of an 80-class model records names, so a run without names has class ids.
    if model_names is None and not runs and results.rows:
        raise InputError(
            f"{results.path}: its category ids are a model's, and the file does not name that "
            "model's classes; give --names or --model"
        )
    class_count = len(model_names) if model_names else None
    rows_by_image = coco_results.convert_model_ids(rows_by_image, class_count, results.path)
    model_classes = _infer_model_classes(results, truth, rows_by_image, name_lists)
    return _ResultRows(rows_by_image, model_classes, bool(name_lists), notes)


def _infer_model_classes(
    results: Results, truth: Annotations, rows_by_image: list[Array], name_lists: NameLists
) -> ModelClasses:
    """Return the model's classes, from the given names or else from the results themselves."""
    class_ids = np.concatenate([rows[:, CLASS_ID_COLUMN] for rows in rows_by_image])
    if ((class_ids < 0) | (class_ids > MAX_CLASSES)).any():
        raise InputError(f"{results.path}: a class id is outside 0 to {MAX_CLASSES}")
    if name_lists:
        names = _choose_name_list(name_lists, int(class_ids.max(initial=0)), results.path)
        return ModelClasses(dict(enumerate(names)), len(names))

    if len(class_ids) == 0:  # The AP is then 0, whatever classes the model has.
        return ModelClasses(dict(enumerate(truth.category_names)), len(truth.categories))

    class_count = int(class_ids.max()) + 1
    stated_names = {
        class_id: name
        for class_id, name in results.class_names.items()
        if 0 <= class_id < class_count
    }
    # A file states only the names of the classes that were found. If those are COCO's names at
    # COCO's positions, the model has COCO's other classes too.
    coco_names = dict(enumerate(COCO_NAMES))
    if stated_names and stated_names.items() <= coco_names.items():
        return ModelClasses(coco_names, len(coco_names))
    return ModelClasses(stated_names, class_count)


def _choose_name_list(name_lists: NameLists, highest_class_id: int, path: str) -> Sequence[str]:
    """Return the one list of names that suits the class ids.

    A file of names can stand for two lists, for example with and without the placeholder category
    that Roboflow puts first. If both lists are long enough for the class ids, the shorter list is
    taken if the results contain its last class. Otherwise the choice is unclear, which is an error.
    """
    long_enough_lists = {names for names in name_lists if highest_class_id < len(names)}
    if not long_enough_lists:
        raise InputError(
            f"{path}: it has the class id {highest_class_id}, but {len(name_lists[0])} names were "
            "given"
        )
    shortest_list = min(long_enough_lists, key=len)
    if len(long_enough_lists) > 1 and len(shortest_list) != highest_class_id + 1:
        raise InputError(
            f"the given names could be {len(name_lists[0])} or {len(name_lists[1])} classes, and "
            f"{path} does not show which; give --names as a plain list, or give --model"
        )
    return shortest_list


def _collect_rows(
    results: Results, truth: Annotations, key_by_photo: dict[str, str]
) -> list[Array]:
    """Return the rows of each scored photo, with boxes in pixels.

    Rows are refused if they are for a photo of another size, are not finite, or are all repeated.
    """
    rows_by_image = []
    for image in truth.images:
        key = key_by_photo.get(image.name)
        if key is None or image.shape is None:
            rows_by_image.append(np.empty((0, ROW_LENGTH)))
            continue
        if results.image_shapes.get(key, image.shape) != image.shape:
            raise InputError(
                f"{results.path}: its boxes are for a photo with the height and width "
                f"{results.image_shapes[key]}, but {image.name} has {image.shape}"
            )
        rows = results.rows[key]
        if not np.isfinite(rows).all():
            raise InputError(f"{results.path}: it holds NaN or infinite values for {image.name}")
        if results.format == "yolo":  # These boxes are fractions of the photo.
            rows = rows.copy()
            rows[:, BOX_COLUMNS] = results.detections(key, image.shape, _NO_COCO_IDS).xyxy
        if _has_every_row_twice(rows):
            raise InputError(
                f"{results.path}: it has every box of {image.name} twice; were two runs joined?"
            )
        rows_by_image.append(rows)
    return rows_by_image


def _has_every_row_twice(rows: Array) -> bool:
    if len(rows) == 0:
        return False
    # Comparing whole rows is slow, so it is done only if the confidences repeat as well.
    distinct_confidence_count = len(set(rows[:, CONFIDENCE_COLUMN].tolist()))
    if 2 * distinct_confidence_count > len(rows):
        return False
    return 2 * len(np.unique(rows, axis=0)) <= len(rows)


def _check_all_photos_were_processed(
    results: Results, truth: Annotations, key_by_photo: dict[str, str], runs: list[RunFiles]
) -> list[str]:
    """Refuse results that are known to have skipped a scored photo, and return any notes.

    In most formats, a photo in which nothing was found looks like a photo that was skipped.
    """
    photos = [image.name for image in truth.images]
    photos_without_rows = [photo for photo in photos if photo not in key_by_photo]
    if not photos_without_rows:
        return []
    if results.rows and len(photos_without_rows) == len(photos):
        raise InputError(f"{results.path}: it names none of the annotated photos")

    has_empty_entry = any(len(rows) == 0 for rows in results.rows.values())
    if runs:
        processed_photos = pair_names(photos, _list_processed_photos(runs))
        skipped_photos = [photo for photo in photos_without_rows if photo not in processed_photos]
    elif results.format == "jsonl" or has_empty_entry:
        # These results would have listed a photo even if nothing had been found in it.
        skipped_photos = photos_without_rows
    else:
        return [
            f"{len(photos_without_rows)} photo(s) have no rows in the results, so their objects "
            "are misses."
        ]
    if skipped_photos:
        raise InputError(
            f"{results.path}: it lacks {len(skipped_photos)} of the {len(photos)} annotated "
            f"photos, such as {skipped_photos[0]}; run the model on those photos too, or give a "
            "folder with only the photos that have results"
        )
    return []


def _list_processed_photos(runs: list[RunFiles]) -> list[str]:
    """Return every photo that the runs processed, including those in which nothing was found."""
    photos = []
    for run in runs:
        journal = run.finished_journal(run.read_formats())
        photos += [record["source"] for _, record in complete_json_lines(journal)]
    return photos


def _refuse_incomplete_results(path: Path) -> None:
    """Refuse an unfinished run, a single shard, and a data set that a run wrote."""
    # A run keeps its results in a journal, detections.partial.jsonl, until it has finished.
    has_journal = any(run.journal.exists() for run in _find_runs(path))
    if has_journal or path.name.endswith(".partial.jsonl"):
        raise InputError(f"{path}: its run is unfinished; complete it with --resume")
    if not path.is_file():
        return
    if path.name.startswith("detections") and SHARD_TAG.search(path.name):
        raise InputError(f"{path} is one shard of a run; give the folder that holds them all")
    if path.name.startswith("annotations") and RunFiles.all_in(path.parent):
        raise InputError(f"{path} is a data set; to score the run that wrote it, give its folder")


def _find_runs(path: Path) -> list[RunFiles]:
    """Return the run, or its shards, that wrote this folder or results file."""
    if not path.exists():
        return []
    return RunFiles.all_in(path.parent if path.name in _RUN_RESULT_NAMES else path)
