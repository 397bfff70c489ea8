"""COCO's ids for images and categories."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from npyolox.conventions.class_names import COCO_IDS, normalize_class_name
from npyolox.errors import InputError
from npyolox.io.annotations import Annotations
from npyolox.io.pairing import pair_names


@dataclass(frozen=True)
class CocoIds:
    """The ids of a set of images and of a model's classes.

    Attributes:
        images: Each source's image id.
        categories: Each class's category id, or ``None`` for a class that the annotations lack.
            With no table at all, a class's category is its own id.
    """

    images: dict[str, int | str]
    categories: Sequence[int | None] | None

    @classmethod
    def assign(
        cls,
        stems: dict[str, str],
        num_classes: int | None,
        names: Sequence[str] | None,
        dataset: Annotations | None = None,
    ) -> CocoIds:
        """Take ids from annotations; else from numeric stems, and COCO's for 80 classes."""
        count = num_classes or (len(names) if names else None)
        if dataset is None:
            numbers = {s: int(stem) for s, stem in stems.items() if stem.isdecimal()}
            # All are numbers or none is. And 7.jpg and 007.jpg are two images.
            whole = len(set(numbers.values())) == len(stems)
            sparse = len(names) == len(COCO_IDS) if names else count == len(COCO_IDS)
            return cls(dict(numbers) if whole else dict(stems), COCO_IDS if sparse else None)
        ids = {image.name: image.id for image in dataset.images}
        pairs = pair_names(stems, ids)
        if absent := [source for source in stems if source not in pairs]:
            raise InputError(f"{absent[0]}: the annotations list no such image")
        images = {source: ids[name] for source, name in pairs.items()}
        return cls(images, _match_categories(dataset, count, names))

    def category(self, class_id: int) -> int | None:
        """Return a class's category id."""
        if self.categories is None:
            return class_id
        return self.categories[class_id] if 0 <= class_id < len(self.categories) else None

    def class_ids(self, categories: list[int]) -> list[int]:
        """The reverse of `category`, for a list."""
        if self.categories is None:
            return categories
        known = {category: class_id for class_id, category in enumerate(self.categories)}
        if strange := set(categories) - set(known):
            raise InputError(
                f"category_id {min(strange)} belongs to no class of the model; COCO results hold "
                "category ids (for COCO itself 1 to 90, with gaps), not class indices"
            )
        return [known[category] for category in categories]


def _match_categories(
    dataset: Annotations, count: int | None, names: Sequence[str] | None
) -> list[int | None]:
    """Map classes to category ids by name or, failing that, by rising id, as YOLOX trains."""
    ids, by_name = [own.id for own in dataset.categories], dataset.by_name()
    places = [by_name.get(normalize_class_name(name)) for name in names or ()]
    matched = {place for place in places if place is not None}
    in_use = set(dataset.instances.nonzero()[0].tolist()) or set(by_name.values())
    if matched and (None not in places or matched >= in_use):
        return [None if place is None else ids[place] for place in places]
    for start in dataset.first_classes():
        agrees = all(own in (None, rank) for rank, own in enumerate(places, start))
        if agrees and (count is None or len(ids) - start in (count, len(places))):
            return list(ids[start:])
    raise InputError(
        f"cannot match the model's {count} classes to the {len(ids)} categories of the "
        "annotations; give --names with the categories' names in training order"
    )
