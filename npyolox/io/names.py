"""Class names, in the forms in which people keep them."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.files import PathLike, parse_json, read_text
from npyolox.conventions.class_names import COCO_NAMES, MAX_CLASSES
from npyolox.errors import InputError

Names = Sequence[str] | Mapping[int, str] | PathLike
NameLists = list[tuple[str, ...]]

_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;=]\s*|\s+)(\S.*)")
_PBTXT_FIELD = re.compile(r"""\b(id|name|display_name)\s*:\s*(?:(\d+)|(["'])(.*?)\3)""")


def names_file(names: Names | None) -> Path | None:
    """Return the file that names are to be read from, unless they are the names themselves."""
    if not isinstance(names, str | os.PathLike):
        return None
    looks_like_path = not isinstance(names, str) or re.fullmatch(r"[^,]*(/[^,]*|\.\w+)", names)
    return Path(names) if looks_like_path or os.path.isfile(names) else None


def read_name_lists(names: Names) -> NameLists:
    """Return each way to read the names, the likeliest first. A model's class count decides."""
    if path := names_file(names):
        readings = _from_file(path)
    elif isinstance(names, str):
        readings = [COCO_NAMES if names.lower() == "coco" else _split(names, ",")]
    else:
        readings = name_lists_from_data(names, "names")
    if not all(readings):
        raise InputError(f"{path or 'names'}: no class names; write one name a line")
    return readings


def read_yaml(path: PathLike) -> Any:
    """Read a YAML file with every value as text, so that a class called ``no`` stays so."""
    import yaml

    try:
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None


def name_lists_from_data(data: Any, where: object) -> NameLists:
    """Read a list, a map between ids and names, a YOLO data set's settings, or COCO's."""
    if isinstance(data, Mapping):
        lowered = {str(key).lower(): value for key, value in data.items()}
        for key in "names", "categories", "classes", "labels", "id2label":
            if isinstance(lowered.get(key), list | Mapping):
                return name_lists_from_data(lowered[key], where)
        for pairs in data.items(), [(number, name) for name, number in data.items()]:
            ids = {str(number) for number, _ in pairs}
            if all(map(str.isdecimal, ids)) and ids & {"0", "1"}:
                return _by_id([(int(number), _name(name, where)) for number, name in pairs], where)
        raise InputError(f"{where}: expected a list of class names, or `names:` with one")
    if isinstance(data, str | bytes) or not isinstance(data, Sequence | np.ndarray):
        raise InputError(f"{where} must be a list of class names, got {type(data).__name__}")
    if not len(data) or not all(isinstance(row, Mapping) for row in data):
        return [tuple(_name(name, where) for name in data)]
    if not all(str(row.get("id")).isdecimal() for row in data):
        raise InputError(f"{where}: each category needs a whole id and a name")
    pairs = [(int(row["id"]), _name(row.get("name"), where)) for row in data]
    ranked = tuple(name for _, name in sorted(pairs))
    # Roboflow puts the parent of all classes first. YOLOX trains with it, other tools without.
    parents = {row.get("supercategory") for row in data}
    return [ranked, ranked[1:]] if len(ranked) > 1 and ranked[0] in parents else [ranked]


def _from_file(path: Path) -> NameLists:
    suffix, text = path.suffix.lower(), read_text(path)
    if suffix in (".yaml", ".yml") or re.search(r"^names *:", text, re.MULTILINE):
        return name_lists_from_data(read_yaml(path), path)
    if suffix == ".json" or re.match(r'\s*[\[{]\s*["{]', text):
        return name_lists_from_data(parse_json(text, path), path)
    if suffix == ".py":  # as YOLOX keeps them
        return name_lists_from_data(_first_literal(text, path), path)
    if re.search(r"^\s*item\s*\{", text, re.MULTILINE):  # TensorFlow's label map
        items = (_PBTXT_FIELD.findall(item) for item in re.split(r"\bitem\s*\{", text)[1:])
        rows = [{key: number or name for key, number, _, name in item} for item in items]
        return name_lists_from_data(
            [{**row, "name": row.get("display_name", row.get("name"))} for row in rows], path
        )
    lines = _split(text, "\n")
    if len(lines) == 1 and "," in text:
        return [_split(text, ","), lines]
    numbered = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    if lines and len(numbered) == len(lines):
        ids, names = [int(match[1]) for match in numbered], [match[2] for match in numbered]
        # "30 km/h" and "50 km/h" are names, and so are "1 euro" and "2 euro".
        rising = ids == sorted(set(ids)) and ids[0] <= 1 and len(set(names)) == len(names)
        if rising or sorted(ids) == list(range(len(ids))):
            return _by_id(list(zip(ids, names, strict=True)), path)
    return [lines]


def _by_id(pairs: list[tuple[int, str]], where: object) -> NameLists:
    """Ids with gaps may be the classes' own numbers, or only give their order, as COCO's do."""
    named = dict(sorted(pairs))
    if len(named) < len(pairs) or max(named, default=0) > MAX_CLASSES:
        raise InputError(f"{where}: a class id is given twice, or is above {MAX_CLASSES}")
    ranked = tuple(named.values())
    placed = tuple(named.get(index, str(index)) for index in range(max(named, default=-1) + 1))
    return [placed, ranked] if 0 in named else [ranked, placed]


def _first_literal(text: str, path: Path) -> Any:
    try:
        statements = (own for own in ast.parse(text).body if isinstance(own, ast.Assign))
        return ast.literal_eval(next(statements).value)
    except (SyntaxError, ValueError, StopIteration, RecursionError):
        raise InputError(f"{path}: expected one assignment of a tuple of names") from None


def _name(value: Any, where: object) -> str:
    if not isinstance(value, str | int | np.integer) or not str(value).strip():
        raise InputError(f"{where}: a class name is {value!r}; give each class a name")
    return str(value).strip()


def _split(text: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(separator))))
