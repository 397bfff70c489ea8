"""Read the file that describes a YOLO data set: ultralytics' ``data.yaml`` or darknet's ``.data``.

Both name the classes, and say where the photos of each split (such as ``train`` or ``val``) are.
Their relative paths start from a folder that the file does not state, because each tool has its own
habit. A path is looked up from each customary folder, and is refused if it exists in two.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npyolox._base.files import parse_json, read_text
from npyolox.conventions.class_names import MAX_CLASSES
from npyolox.errors import InputError
from npyolox.io.datasets.annotation_table import PRELABEL_YAML_HEADER, check_dataset_version
from npyolox.io.datasets.label_files import check_file_size, glob_ignoring_case
from npyolox.io.datasets.splits import SPLIT_NAMES
from npyolox.io.names import name_lists_from_data, read_name_lists, read_yaml
from npyolox.io.sources import expand_source, unique_paths

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_USUAL_FILE_NAMES = ("data.yaml", "data.yml", "dataset.yaml")

# Many other files have these suffixes, such as a trainer's settings, or the weights in
# model.onnx.data. A file that describes a data set has a line that starts with "names:" in YAML, or
# with "names =" for darknet.
_NAMES_LINE = re.compile(rb"^(\xef\xbb\xbf)?(names *:| *names *=)", re.MULTILINE)
# That line is sought in this many bytes at the start of a file. The size is chosen, not measured.
_PREVIEW_BYTES = 16_384

_YAML_NULL_TEXTS = ("", "null", "~")


class MissingSplitError(InputError):
    """The folder or list that a data set gives for a split does not exist."""


@dataclass
class YoloConfig:
    """What a data set says about itself.

    Attributes:
        location: The file or folder that the facts come from.
        class_names: The name of each class id, or ``()`` if the names and their number are unknown.
        split_paths: For each split, the folders of photos or the ``.txt`` lists of photos.
        base_folders: The folders from which relative paths may start.
        has_keypoints: Whether the rows of the label files have keypoints after the box.
        started_as_prelabels: Whether `npyolox detect` wrote the file.
    """

    location: Path
    class_names: tuple[str, ...] = ()
    split_paths: dict[str, list[str]] = field(default_factory=dict)
    base_folders: list[Path] = field(default_factory=list)
    has_keypoints: bool = False
    started_as_prelabels: bool = False

    def list_photos(self, split: str) -> list[str]:
        """Return the paths of a split's photos. A list of photos may name missing files."""
        photos = []
        for split_path in self.split_paths[split]:
            (path,) = _resolve_paths([split_path], self.base_folders, self.location)
            if os.path.isdir(path):
                photos += expand_source(path)
            elif os.path.isfile(path):
                photos += _read_photo_list(Path(path), self.base_folders)
            else:
                raise MissingSplitError(
                    f"{self.location}: the split {split} is at {path}, which does not exist; "
                    "correct the paths in the file, or give the photos and their labels folder"
                )
        return unique_paths(photos)


def find_config_file(folder: Path) -> Path | None:
    """Return the file that describes a data set, if one lies directly in this folder."""
    candidates = [
        file for suffix in CONFIG_SUFFIXES for file in glob_ignoring_case(folder, f"*{suffix}")
    ]
    files = [file for file in candidates if file.name.lower() in _USUAL_FILE_NAMES]
    if not files:
        files = [file for file in candidates if _has_names_line(file)]
    if len(files) > 1:
        raise InputError(f"{folder} holds both {files[0].name} and {files[1].name}; name one")
    return files[0] if files else None


def _has_names_line(path: Path) -> bool:
    with path.open("rb") as file:
        return _NAMES_LINE.search(file.read(_PREVIEW_BYTES)) is not None


def read_config(path: Path) -> YoloConfig:
    """Read a ``data.yaml`` or a darknet ``.data`` file."""
    check_file_size(path)
    return _read_darknet_data(path) if path.suffix.lower() == ".data" else _read_data_yaml(path)


def _read_data_yaml(path: Path) -> YoloConfig:
    raw_settings = read_yaml(path)
    if not isinstance(raw_settings, dict):
        raise InputError(f"{path}: expected keys such as `names:` and `val:`")
    # CVAT names a split after its task's subset, which is often capitalised.
    settings = {
        key.strip().lower(): value
        for key, value in raw_settings.items()
        if value not in _YAML_NULL_TEXTS
    }
    config = YoloConfig(path, _class_names_from_yaml(settings, path))
    config.has_keypoints = "kpt_shape" in settings

    for split in SPLIT_NAMES:
        if settings.get(split):
            config.split_paths[split] = _as_path_list(settings[split], split, path)
    config.base_folders = [path.parent]
    if settings.get("path"):
        root = _as_path_list(settings["path"], "path", path)[0]
        start_folders = [path.parent, Path(), *_ultralytics_datasets_folders()]
        config.base_folders = [folder / os.path.expanduser(root) for folder in start_folders]

    first_line, _, _ = read_text(path).partition("\n")
    if first_line.startswith(PRELABEL_YAML_HEADER):
        check_dataset_version(first_line.removeprefix(PRELABEL_YAML_HEADER).strip(), path)
        config.started_as_prelabels = True
    return config


def _class_names_from_yaml(settings: dict[str, Any], path: Path) -> tuple[str, ...]:
    """Return the names under ``names``. With only a count ``nc``, each class is named by its id."""
    class_count = settings.get("nc")
    if class_count is not None:
        if not isinstance(class_count, str) or not class_count.isdecimal():
            raise InputError(f"{path}: `nc:` must be the number of classes")
        if float(class_count) > MAX_CLASSES:
            raise InputError(f"{path}: `nc:` is over the limit of {MAX_CLASSES} classes")
        if "names" not in settings:
            return tuple(str(class_id) for class_id in range(int(class_count)))

    # Label files use the ids in data.yaml directly, even if those ids have gaps. The longest
    # candidate is the list that keeps the gaps, so that each name stays at the index of its id.
    candidates = name_lists_from_data(settings, path)
    if class_count is not None and all(len(names) != int(class_count) for names in candidates):
        raise InputError(
            f"{path}: `nc:` is {class_count}, but there are {len(candidates[0])} names; correct "
            "one of the two"
        )
    return max(candidates, key=len)


def _as_path_list(value: Any, key: str, path: Path) -> list[str]:
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, str) for entry in paths):
        raise InputError(f"{path}: `{key}:` must be a path, or a list of paths")
    return [entry.replace("\\", "/") for entry in paths]


def _ultralytics_datasets_folders() -> list[Path]:
    """Return the folder that ultralytics keeps data sets in, if the user has set ultralytics up."""
    import platformdirs

    settings_folder = platformdirs.user_config_path("Ultralytics", appauthor=False, roaming=True)
    settings_file = settings_folder / "settings.json"
    if not settings_file.is_file():
        return []
    settings = parse_json(read_text(settings_file), settings_file)
    if not isinstance(settings, dict) or "datasets_dir" not in settings:
        return []
    return [Path(str(settings["datasets_dir"]))]


def _read_darknet_data(path: Path) -> YoloConfig:
    """Read lines such as ``valid = data/valid.txt``. Darknet is usually run one folder higher."""
    settings = {}
    for line in read_text(path).split("\n"):
        key, _, value = line.partition("=")
        if value.strip():
            settings[key.strip()] = value.strip().replace("\\", "/")

    config = YoloConfig(path, base_folders=[path.parent, path.parent / os.pardir])
    config.split_paths = {split: [settings[split]] for split in SPLIT_NAMES if split in settings}
    if "names" in settings:
        (names_path,) = _resolve_paths([settings["names"]], config.base_folders, path)
        config.class_names = read_name_lists(Path(names_path))[0]
        stated_count = settings.get("classes", "")
        if stated_count.isdecimal() and float(stated_count) != len(config.class_names):
            raise InputError(
                f"{path}: `classes` is {stated_count}, but {names_path} has "
                f"{len(config.class_names)} names; correct one of the two"
            )
    return config


def _read_photo_list(list_file: Path, base_folders: Sequence[Path]) -> list[str]:
    """Return the photos in a file such as ``val.txt``, which has one path on each line."""
    lines = [line.strip().replace("\\", "/") for line in read_text(list_file).split("\n")]
    paths = [line for line in lines if line]
    if all(path.startswith("./") for path in paths):
        # In ultralytics, such paths start from the list's own folder.
        return _resolve_paths(paths, [list_file.parent], list_file)
    return _resolve_paths(paths, [list_file.parent, *base_folders, Path()], list_file)


def _resolve_paths(paths: list[str], base_folders: Sequence[Path], location: Path) -> list[str]:
    """Join the paths to the one base folder in which any of them exists, or else to the first."""
    # Roboflow puts "../" before its paths and CVAT puts "data/", although both mean the data set's
    # own folder. As in those tools, the prefix is removed only if the path does not exist with it.
    for prefix in ("", "../", "data/"):
        resolved_by_real_path: dict[str, list[str]] = {}
        for folder in base_folders:
            joined_paths = [_join(folder, path.removeprefix(prefix)) for path in paths]
            existing_path = next((path for path in joined_paths if os.path.exists(path)), None)
            if existing_path:
                resolved_by_real_path.setdefault(os.path.realpath(existing_path), joined_paths)
        if len(resolved_by_real_path) > 1:
            first_path, second_path, *_ = resolved_by_real_path
            raise InputError(
                f"{location}: a relative path could mean {first_path} or {second_path}; write it "
                "as an absolute path"
            )
        if resolved_by_real_path:
            return next(iter(resolved_by_real_path.values()))
    return [_join(base_folders[0], path) for path in paths]


def _join(folder: Path, path: str) -> str:
    return os.path.normpath(os.path.join(folder, path))
