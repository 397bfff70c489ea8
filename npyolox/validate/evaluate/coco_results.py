"""Interpret the image ids and category ids of a COCO results file, for `saved_results`.

Such a file uses one of two id schemes:

- ``annotations``: the ids of the COCO file that is the ground truth, as the format prescribes.
- ``model``: the ids that ``npyolox detect --format coco`` writes if it is not given annotations.
  An image id is then the stem of the photo's file name. A category id is the class id, except that
  a model with 80 classes uses the ids of the COCO data set, which run from 1 to 90.

``results.rows`` maps each image id, as text, to an array with one row for each detection. The
class column of those rows holds the file's category ids until a ``convert_`` function here replaces
them with class ids. ``truth`` is the ground truth, whose classes are called *categories*.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.class_names import COCO_IDS
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import Annotations
from npyolox.io.datasets.class_pairing import ClassMap, ModelClasses, pair_classes
from npyolox.io.datasets.coco_json import are_coco_categories
from npyolox.io.output_names import output_stems
from npyolox.io.results.coco import default_category_ids
from npyolox.io.results.readers import Results
from npyolox.io.results.rows import CLASS_ID_COLUMN

IdScheme = Literal["annotations", "model"]

# This advice ends each error message about ids that do not fit the ground truth.
ID_REMEDY = (
    "pass --ids model and --names if the file has the photos' stems and the model's class ids, or "
    "write results with `npyolox detect --format coco --annotations FILE`"
)

# This marks a row that is to be dropped.
_NO_CLASS = -1


def infer_id_scheme(results: Results, truth: Annotations, photos: list[str]) -> IdScheme:
    """Return the scheme that the file's image ids belong to.

    The result is ``model`` if the ids can only be the photos' stems. Otherwise it is
    ``annotations``, which the COCO format prescribes.

    Raises:
        InputError: The ids are valid in both schemes, but name different photos in each.
    """
    if truth.label_format != "COCO":  # The other formats have no ids.
        return "model"
    stem_id_by_photo = _ids_from_stems(results, photos)
    could_be_stems = results.rows.keys() <= set(stem_id_by_photo.values())
    could_be_annotation_ids = results.rows.keys() <= _image_ids_in_annotations(truth)
    if could_be_stems and not could_be_annotation_ids:
        return "model"
    if could_be_stems and could_be_annotation_ids:
        ids_if_stems = _select_photos_with_results(stem_id_by_photo, results, truth)
        if ids_if_stems != find_image_ids(results, truth, photos, "annotations"):
            raise InputError(
                f"{results.path}: cannot tell whether its image ids are those of the annotations "
                "or the numbers in the photos' names; pass --ids annotations or --ids model"
            )
    return "annotations"


def find_image_ids(
    results: Results, truth: Annotations, photos: list[str], scheme: IdScheme
) -> dict[str, str]:
    """Map each scored photo that has results to its image id, as text."""
    if scheme == "model":
        id_by_photo = _ids_from_stems(results, photos)
        _refuse_shared_image_ids(id_by_photo, results)
    elif truth.label_format != "COCO":
        raise InputError(
            f"{results.path}: its ids refer to a COCO annotations file, but the labels are in the "
            f"{truth.label_format} format; give that COCO file as the ground truth"
        )
    else:
        id_by_photo = {image.name: str(image.id) for image in truth.images}
        unknown_ids = {str(key) for key in results.rows} - _image_ids_in_annotations(truth)
        if unknown_ids:
            raise InputError(
                f"{results.path}: image_id {min(unknown_ids)} is not in the annotations; "
                f"{ID_REMEDY}"
            )
    return _select_photos_with_results(id_by_photo, results, truth)


def _refuse_shared_image_ids(id_by_photo: dict[str, str], results: Results) -> None:
    """Refuse an image id that could name two photos, as 7 could name 07.jpg and 007.jpg."""
    photo_by_id: dict[str, str] = {}
    for photo, image_id in id_by_photo.items():
        if image_id in photo_by_id and image_id in results.rows:
            raise InputError(
                f"{results.path}: image_id {image_id} could be {photo_by_id[image_id]} or {photo}; "
                "write results with `npyolox detect --format coco --annotations FILE`"
            )
        photo_by_id[image_id] = photo


def _select_photos_with_results(
    id_by_photo: dict[str, str], results: Results, truth: Annotations
) -> dict[str, str]:
    """Return the entries of the photos that are scored and whose ids occur in the results."""
    return {
        image.name: id_by_photo[image.name]
        for image in truth.images
        if id_by_photo[image.name] in results.rows
    }


def convert_model_ids(
    rows_by_image: list[Array], class_count: int | None, path: str
) -> list[Array]:
    """Return the rows with class ids in place of category ids of the ``model`` scheme."""
    category_ids = default_category_ids(class_count)
    if category_ids is None:  # The category ids already are the class ids.
        return rows_by_image
    class_by_category_id = {
        category_id: class_id for class_id, category_id in enumerate(category_ids)
    }
    unknown_ids = _used_category_ids(rows_by_image) - class_by_category_id.keys()
    if unknown_ids:
        raise InputError(
            f"{path}: category_id {min(unknown_ids)} is not one of COCO's, which run from 1 to 90 "
            "with gaps; write results with `npyolox detect --format coco --annotations FILE`"
        )
    return _replace_ids(rows_by_image, class_by_category_id)


def convert_annotation_ids(
    rows_by_image: list[Array],
    truth: Annotations,
    model_names: Sequence[str] | None,
    class_map: ClassMap | None,
    path: str,
) -> tuple[list[Array], bool]:
    """Replace the annotations' category ids in the rows by class ids.

    Returns:
        The new rows, and a flag that says what the new class ids refer to. If every detected
        category is paired with a class of the model, the flag is true and a class id is an index
        into ``model_names``. Otherwise the flag is false and a class id is an index into
        ``truth.categories``.
    """
    category_ids = [category.id for category in truth.categories]
    index_by_category_id = dict(zip(category_ids, truth.merged_category_indices(), strict=True))
    used_ids = _used_category_ids(rows_by_image)
    unknown_ids = used_ids - index_by_category_id.keys()
    if are_coco_categories(truth.categories):  # The annotations may be a subset of COCO's classes.
        unknown_ids -= set(COCO_IDS)
    if unknown_ids:
        raise InputError(
            f"{path}: category_id {min(unknown_ids)} is not in the annotations; {ID_REMEDY}"
        )

    # The second dict, made without --map, overrides the first. That is because `npyolox detect` has
    # no --map: it wrote each class under the category that has the class's name or position.
    class_by_category_index = {
        **_find_class_of_each_category(model_names or (), truth, class_map),
        **_find_class_of_each_category(model_names or (), truth, class_map=None),
    }
    class_by_category_id = {
        category_id: class_by_category_index[index]
        for category_id, index in index_by_category_id.items()
        if index in class_by_category_index
    }
    detected_ids = used_ids & index_by_category_id.keys()
    if class_by_category_id and detected_ids <= class_by_category_id.keys():
        return _replace_ids(rows_by_image, class_by_category_id), True
    return _replace_ids(rows_by_image, index_by_category_id), False


def _find_class_of_each_category(
    model_names: Sequence[str], truth: Annotations, class_map: ClassMap | None
) -> dict[int, int]:
    """Map category indices to class ids. The result is empty if `pair_classes` refuses."""
    model_classes = ModelClasses(dict(enumerate(model_names)), len(model_names))
    try:
        pairing = pair_classes(model_classes, truth, class_map)
    except InputError:
        return {}
    class_by_category = {
        category: class_id for class_id, category in pairing.category_by_class.items()
    }
    # A category that was merged into another one gets the class of that other category.
    return {
        category: class_by_category[merged_into]
        for category, merged_into in enumerate(pairing.scored_as)
        if merged_into in class_by_category
    }


def _image_ids_in_annotations(truth: Annotations) -> set[str]:
    scored_ids = [image.id for image in truth.images]
    return {str(image_id) for image_id in scored_ids + truth.unscored_image_ids}


def _ids_from_stems(results: Results, photos: list[str]) -> dict[str, str]:
    """Return each photo's image id in the ``model`` scheme.

    The id of 007.jpg is "007" or 7. If there is also a 7.jpg, the id 7 belongs to that photo alone.
    """
    stem_by_photo = output_stems(photos)
    stems = set(stem_by_photo.values())
    id_by_photo = {}
    for photo, stem in stem_by_photo.items():
        without_leading_zeros = str(int(stem)) if stem.isdecimal() else stem
        keeps_exact_stem = stem in results.rows or without_leading_zeros in stems
        id_by_photo[photo] = stem if keeps_exact_stem else without_leading_zeros
    return id_by_photo


def _used_category_ids(rows_by_image: list[Array]) -> set[int]:
    all_ids = np.concatenate([rows[:, CLASS_ID_COLUMN] for rows in rows_by_image])
    return {int(category_id) for category_id in np.unique(all_ids)}


def _replace_ids(rows_by_image: list[Array], new_id_by_old_id: Mapping[int, int]) -> list[Array]:
    """Return copies of the rows with new class ids, and drop rows whose id has no replacement."""
    all_rows = np.concatenate(rows_by_image)
    old_ids, position_in_old_ids = np.unique(all_rows[:, CLASS_ID_COLUMN], return_inverse=True)
    new_ids = np.array([new_id_by_old_id.get(int(old_id), _NO_CLASS) for old_id in old_ids])
    all_rows[:, CLASS_ID_COLUMN] = new_ids[position_in_old_ids]

    image_ends = np.cumsum([len(rows) for rows in rows_by_image])
    new_rows_by_image = np.split(all_rows, image_ends[:-1])
    if _NO_CLASS in new_ids:
        return [rows[rows[:, CLASS_ID_COLUMN] != _NO_CLASS] for rows in new_rows_by_image]
    return new_rows_by_image
