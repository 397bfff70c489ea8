"""Decide which category each class is. Where names cannot tell, the boxes do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.class_names import COCO_IDS, COCO_NAMES, normalize_class_name
from npyolox.errors import InputError
from npyolox.io.annotations import Annotations
from npyolox.io.results.form import to_corners
from npyolox.ops.boxes import box_iou

# A class's number in the results -> its category's index, or -1 if the annotations lack it.
Pairing = dict[int, int]

_PHOTOS_SAMPLED = 300
_LEAST_VOTES = 3  # for any pairing but the usual one
_LEAST_SHARE = 0.3  # of the objects that were found: even a poor model names this many rightly
_LEAST_AGAINST, _KEEPS_TO = 5, 0.75


def located(truth: Annotations, tables: Sequence[Array]) -> Array:
    """Return ``[N, 2]``: for each object that was found, the class given to it and its category.

    Args:
        tables: For each image, ``[n, 6]`` x1, y1, x2, y2, confidence, class.
    """
    edges = truth.boxes[:, 6].searchsorted(np.arange(len(tables) + 1))
    pairs = [np.empty((0, 2))]
    for index in range(0, len(tables), len(tables) // _PHOTOS_SAMPLED + 1):
        boxes, table = truth.boxes[edges[index] : edges[index + 1]], tables[index]
        # Only as many of the best as there are objects: a hundred weak boxes hit anything.
        best = table[np.argsort(-table[:, 4], kind="stable")[: len(boxes)]]
        if len(best):
            overlaps = box_iou(best[:, :4], to_corners(boxes[:, :4], "ltwh"))
            pairs.append(np.c_[best[:, 5], boxes[overlaps.argmax(1), 7]][overlaps.max(1) >= 0.5])
    return np.concatenate(pairs).astype(np.int64)


def by_names(truth: Annotations, names: Mapping[int, str]) -> Pairing:
    """Pair each class with the category of its name."""
    categories = truth.category_index_by_name()
    return {
        number: categories.get(normalize_class_name(name), -1) for number, name in names.items()
    }


def by_rank(truth: Annotations, count: int | None = None) -> list[Pairing]:
    """Return the pairings in order of category id, as YOLOX trains, that suit ``count`` classes."""
    merged = list(by_names(truth, dict(enumerate(own.name for own in truth.categories))).values())
    pairings = [dict(enumerate(merged[start:])) for start in truth.possible_first_class_indices()]
    return [own for own in pairings if count in (None, len(own))]


def by_ids(truth: Annotations) -> Pairing:
    """Pair each number with the category that has it as its id."""
    return by_names(truth, dict(truth.categories))


def are_numbered(truth: Annotations) -> bool:
    """Whether the categories have no names, as in a YOLO data set that lists none."""
    return all(own.name == str(own.id) for own in truth.categories)


def as_coco(truth: Annotations, sparse: bool) -> list[Pairing]:
    """Return the pairing for COCO's 80 classes or its sparse ids, if a category has such a name."""
    names = map(str, range(80)) if are_numbered(truth) else COCO_NAMES
    pairing = by_names(truth, dict(zip(COCO_IDS if sparse else range(80), names, strict=True)))
    return [pairing] if max(pairing.values()) >= 0 else []


def renamed(truth: Annotations, tables: Sequence[Array], named: Pairing) -> Pairing:
    """Pair a class whose name differs with the category in its place, if its boxes lie on those."""
    matched = {number: own for number, own in named.items() if own >= 0}
    ranked = [own for own in by_rank(truth, len(named)) if matched.items() <= own.items()]
    if not ranked or len(matched) == len(named):
        return named
    found, paired = located(truth, tables), dict(named)
    for number in named.keys() - matched.keys():
        lies_on = found[found[:, 0] == number, 1]
        # A class that finds nothing shows nothing, and goes with the majority.
        agrees = (
            (lies_on == ranked[0][number]).mean() if len(lies_on) else len(matched) / len(named)
        )
        if agrees >= 0.5:
            paired[number] = ranked[0][number]
    return paired


def choose(
    truth: Annotations, tables: Sequence[Array], pairings: Iterable[Pairing], refusal: str
) -> Pairing:
    """Return the pairing that the boxes bear out best. The first is the usual one."""
    used = set(np.unique(np.concatenate([table[:, 5] for table in tables])).astype(int).tolist())
    found, listed = located(truth, tables).tolist(), list(pairings)
    possible = [own for own in listed if used <= own.keys()]
    votes = [sum(own[given] == category for given, category in found) for own in possible]
    if possible:
        best = possible[votes.index(max(votes))]
        borne_out = len(found) < 10 or max(votes) >= _LEAST_SHARE * len(found)
        enough = best == listed[0] or max(votes) >= min(_LEAST_VOTES, len(found) or 1)
        if borne_out and enough and not _is_contradicted(best, found):
            return best
    raise InputError(refusal)


def _is_contradicted(pairing: Pairing, found: list[list[int]]) -> bool:
    """Whether a class and a category keep to each other, though one is paired elsewhere.

    One frequent class that is paired rightly would outvote that.
    """
    classes, categories = (Counter(own[side] for own in found) for side in (0, 1))
    return any(
        count >= max(_LEAST_AGAINST, _KEEPS_TO * classes[given], _KEEPS_TO * categories[category])
        and pairing[given] != category
        and (pairing[given] >= 0 or category in pairing.values())
        for (given, category), count in Counter(map(tuple, found)).items()
    )
