"""What a port hands in: for each photo, any of its input, layers, outputs and detections."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array, Shape
from npyolox._base.files import PathLike
from npyolox.detections import Detections
from npyolox.errors import InputError
from npyolox.io.pairing import pair_names
from npyolox.io.results.coco import CocoIds
from npyolox.io.results.form import PortFormat
from npyolox.io.results.readers import (
    RESULT_SUFFIXES,
    Results,
    as_detections,
    find_results,
    is_different_file,
    read_results,
)
from npyolox.io.results.run_files import RunFiles
from npyolox.io.sources import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from npyolox.io.tensors import TENSOR_SUFFIXES, TEXT_SUFFIXES, read_tensor, reshape_to_expected

Theirs = PathLike | Mapping[str, Any] | Detections | Array
Tensor = Path | Array  # a file is read only when its turn comes

_TENSOR_NAME = re.compile(r"input(?:_?0)?|outputs?_?(\d*)")
# Photos, reports and models may lie in a port's folder, and cannot be mistaken for its results.
_NO_RESULTS = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".html", ".xml", ".md", ".onnx")
_FLOATS: dict[float, str] = {2: "<f2", 4: "<f4", 8: "<f8"}


class Port:
    """A port's stages, by photo.

    Args:
        theirs: A folder, a file, a dict of stages, or bare detections.
        photos: The photos' paths; for one that has none, any name.
        single: Whether one photo is compared, to which whatever names no photo belongs.
        names: The model's class names.

    Attributes:
        notes: What a report should say about how the files were read.
    """

    def __init__(
        self,
        theirs: Theirs,
        photos: list[str],
        single: bool,
        form: PortFormat,
        ids: CocoIds,
        names: Sequence[str] | None,
    ) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, dict[int, Tensor]] = {}
        self.layers: dict[str, dict[str, Tensor]] = {}
        self.detections: dict[str, Detections | tuple[Results, str | None]] = {}
        self.notes: list[str] = []
        self.files: list[Path] = []
        self.form, self._photos, self._single = form, photos, single
        self._ids, self._names = ids, names

        if isinstance(theirs, str | os.PathLike):
            if not (path := Path(theirs)).exists():
                raise InputError(f"{path}: no such file or folder")
            if path.is_dir():
                self._read_folder(path)
            else:
                self._read_file(path)
        elif not single:
            raise InputError("a folder of photos is compared with a results file or a folder")
        else:
            self._take(theirs if isinstance(theirs, Mapping) else {"detections": theirs})
        if not (self.inputs or self.outputs or self.layers or self.detections):
            raise InputError(
                f"{theirs}: nothing to compare; expected input.npy, output0.npy... (or .bin) or "
                "detections.csv"
            )

    def found_in(self, photo: str, image_shape: Shape) -> Detections:
        """Return their detections as they wrote them, less any rows that only fill a buffer."""
        if isinstance(found := self.detections[photo], tuple):
            found = found[0].detections(found[1], image_shape, self._ids)
        padding = (found.confidence <= 0) & ((found.xyxy <= 0).all(1) | (found.class_id < 0))
        return found[~padding] if padding.any() else found

    def input_of(self, photo: str, shape: tuple[int, ...], channels_last: bool) -> Array:
        """Return their input as float32 of our ``[1, 3, H, W]``."""
        given, form = self.inputs[photo], self.form
        signed = form.input_zero_point < 0 or form.dtype == "int8"
        array = _read(given, int(np.prod(shape)), "i1" if signed else "u1")
        if array.shape[-1:] == (3,) or (array.ndim == 1 and channels_last):
            array = reshape_to_expected(array, (1, *shape[2:], 3), _name(given, "input")).transpose(
                0, 3, 1, 2
            )
        tensor = reshape_to_expected(array, shape, _name(given, "input")).astype(np.float32)
        return np.asarray((tensor - form.input_zero_point) * form.input_scale, np.float32)

    def outputs_of(self, photo: str, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        """Return their outputs as float32, in the order and the shapes of ours."""
        given = [self.outputs[photo][index] for index in sorted(self.outputs[photo])]
        if len(given) != len(shapes):
            raise InputError(f"the model has {len(shapes)} output(s), but {len(given)} were given")
        sizes, dtype = [int(np.prod(shape)) for shape in shapes], str(self.form.dtype)
        raw = [
            own
            for own in given
            if isinstance(own, Path) and own.suffix.lower() in TENSOR_SUFFIXES[1:]
        ]
        if dtype == "auto":  # all raw files have one type, which their sizes show
            width = (
                sum(own.stat().st_size for own in raw) / sum(sizes) if len(raw) == len(given) else 4
            )
            dtype = _FLOATS.get(width, "<f4")
            if width == 1:
                raise InputError(
                    f"{raw[0]}: it has one byte a value; say --form "
                    "dtype=int8,scale=S,zero_point=Z (or uint8)"
                )
        arrays = []
        for index, own in enumerate(given):
            array = read_tensor(own, dtype) if isinstance(own, Path) else own
            if array.dtype.kind in "iu" or self.form.scale:
                scale, zero_point = self.form.quantization(index, len(given))
                array = (array.astype(np.float32) - zero_point) * scale
            arrays.append(array.astype(np.float32))
        # Runtimes list outputs in different orders, so pair them by size.
        by_size = sorted(range(len(arrays)), key=lambda index: arrays[index].size)
        ranks = np.argsort(np.argsort(sizes, kind="stable"))
        return [
            self._shaped(arrays[index], shape, _name(given[index], f"output{index}"))
            for index, shape in zip((by_size[rank] for rank in ranks), shapes, strict=True)
        ]

    def layer_of(self, photo: str, name: str, size: int) -> Array:
        """Return one of their intermediate tensors, in whatever shape it was given."""
        return _read(self.layers[photo][name], size, "u1")

    def _shaped(self, array: Array, shape: tuple[int, ...], name: str) -> Array:
        """Channels on the other end are taken if a shape shows that, or the form says so."""
        for axes in transpositions(len(shape)):
            other = tuple(shape[axis] for axis in axes)
            shown = other != shape and array.ndim > 1 and array.shape in (other, other[1:])
            if shown or (self.form.transposed and array.ndim == 1):
                return np.ascontiguousarray(
                    reshape_to_expected(array, other, name).transpose(np.argsort(axes))
                )
        return reshape_to_expected(array, shape, name)

    def _take(self, stages: Mapping[str, Any]) -> None:
        (photo,) = self._photos
        for stage, value in stages.items():
            if stage not in ("input", "layers", "outputs", "detections"):
                raise InputError(f"unknown stage {stage!r}; use input, layers, outputs, detections")
            if value is None:
                continue
            if stage == "input":
                self.inputs[photo] = np.asarray(value)
            elif stage == "layers":
                self.layers[photo] = {name: np.asarray(own) for name, own in value.items()}
            elif stage == "outputs":
                arrays = [value] if isinstance(value, np.ndarray) else value
                self.outputs[photo] = dict(enumerate(map(np.asarray, arrays)))
            else:
                self.detections[photo] = as_detections(value)

    def _read_file(self, path: Path) -> None:
        if (
            not _TENSOR_NAME.fullmatch(path.stem.lower())
            or path.suffix.lower() not in TENSOR_SUFFIXES
        ):
            self._add_results(path, self._photos)
        elif self._single:
            self._add_tensor(self._photos[0], path)
        else:
            raise InputError(
                f"{path}: tensors of many photos go in a folder for each, named for it"
            )

    def _read_folder(self, folder: Path) -> None:
        """Read the whole folder. What is passed over in silence could hide a difference."""
        if whole := find_results(folder):
            self._add_results(folder, self._photos)
        if folder.name == "labels" or RunFiles.all_in(folder):
            return
        entries = [path for path in _visible(folder) if path not in whole and path.name != "drawn"]
        named = {path.name if path.is_dir() else path.stem: path for path in entries}
        owners = {named[name]: photo for photo, name in pair_names(self._photos, named).items()}
        for path in entries:
            if photo := owners.get(path):
                if path.is_dir():
                    self._read_photos_folder(photo, path)
                elif whole:
                    self.notes.append(f"{path.name} was not read, since {whole[0].name} covers it.")
                else:
                    self._add_results(path, [photo])
            elif self._is_another_photos(path):
                continue
            elif self._single:
                self._add_entry(self._photos[0], path)
            else:
                raise InputError(_not_understood(path, "it is named for none of the photos"))
        if self.detections and not self._single:  # a photo without a file has no detections
            empty = as_detections([])
            self.detections = {photo: self.detections.get(photo, empty) for photo in self._photos}

    def _read_photos_folder(self, photo: str, folder: Path) -> None:
        if results := find_results(folder):
            if photo in self.detections:
                raise InputError(f"{folder}: the detections of {photo} are given twice; remove one")
            self._add_results(folder, [photo])
        for path in _visible(folder):
            if path not in results:
                self._add_entry(photo, path)

    def _add_entry(self, photo: str, path: Path) -> None:
        if path.is_dir() and path.name.lower() == "layers":
            for file in sorted(path.rglob("[!.]*")):
                if file.is_file():
                    self._add_layer(photo, file.relative_to(path).with_suffix("").as_posix(), file)
        elif path.is_dir():
            if any(not _is_no_result(own) for own in path.rglob("[!.]*") if own.is_file()):
                raise InputError(
                    _not_understood(path, "it is named neither layers nor for a photo")
                )
        elif _TENSOR_NAME.fullmatch(path.stem.lower()):
            self._add_tensor(photo, path)
        elif path.suffix.lower() in TENSOR_SUFFIXES:
            self._add_layer(photo, path.stem, path)
        else:
            raise InputError(_not_understood(path, "it is not input, output0... or detections"))

    def _add_tensor(self, photo: str, path: Path) -> None:
        if path.suffix.lower() not in (*TENSOR_SUFFIXES, *TEXT_SUFFIXES):
            raise InputError(_not_understood(path, "a tensor is .npy, .bin, .raw, .txt or .csv"))
        self.files.append(path)
        number = _TENSOR_NAME.fullmatch(path.stem.lower())[1]  # type: ignore[index]
        held: Any = self.inputs if number is None else self.outputs.setdefault(photo, {})
        key = photo if number is None else int(number or 0)
        if key in held and ".npy" not in (held[key].suffix.lower(), path.suffix.lower()):
            raise InputError(f"{path} and {held[key].name} are the same tensor; remove one")
        if key not in held or path.suffix.lower() == ".npy":  # which knows its shape
            held[key] = path

    def _add_layer(self, photo: str, name: str, path: Path) -> None:
        if path.suffix.lower() not in (*TENSOR_SUFFIXES, *TEXT_SUFFIXES):
            raise InputError(_not_understood(path, "a tensor is .npy, .bin, .raw, .txt or .csv"))
        self.files.append(path)
        self.layers.setdefault(photo, {})[name] = path

    def _add_results(self, path: Path, photos: list[str]) -> None:
        """Give each of these photos its rows. One that a table does not mention has none."""
        self.files.append(path)
        results = read_results(path, self.form, self._names)
        keys: dict[str, str | None] = dict(results.image_keys_for(photos, self._ids))
        if len(photos) == 1 and (self._single or len(self._photos) > 1):
            (photo,) = photos
            if not keys and len(results.rows) == 1:  # whatever they call it, unless it is another
                (only,) = results.rows
                keys = {} if only and is_different_file(only, photo) else {photo: only}
            if not keys and results.rows and results.format not in ("csv", "coco"):
                raise InputError(f"{path}: none of its {len(results.rows)} image(s) is {photo}")
        elif results.rows and not keys:
            raise InputError(
                f"{path}: it names none of the {len(photos)} photos; a table for a folder needs a "
                "source column"
            )
        elif unused := len(set(results.rows) - set(keys.values())):
            self.notes.append(f"{unused} image(s) in the results are not among the photos.")
        if results.rows and (absent := len(photos) - len(keys)):
            self.notes.append(f"{absent} image(s) are not in the results: they count as empty.")
        self.detections.update({photo: (results, keys.get(photo, "")) for photo in photos})

    def _is_another_photos(self, path: Path) -> bool:
        """Whether it is for a photo that lies beside the one that is compared."""
        beside, stem = Path(self._photos[0]).parent, path.name if path.is_dir() else path.stem
        if not self._single or (path.is_file() and path.suffix.lower() not in RESULT_SUFFIXES):
            return False
        if _TENSOR_NAME.fullmatch(stem.lower()):
            return False
        names = (stem + suffix for own in IMAGE_SUFFIXES for suffix in (own, own.upper()))
        return any(os.path.isfile(beside / name) for name in names)


def transpositions(rank: int) -> list[tuple[int, ...]]:
    """Return the orders of axes that put an output's channels on its other end."""
    return {3: [(0, 2, 1)], 4: [(0, 2, 3, 1), (0, 3, 1, 2)]}.get(rank, [])  # type: ignore[return-value]


def _read(given: Tensor, size: int, byte: str) -> Array:
    """Read a tensor of that many values. A raw file's length shows its type."""
    if not isinstance(given, Path):
        return given
    width = given.stat().st_size / size
    return read_tensor(given, byte if width == 1 else _FLOATS.get(width, "<f4"))


def _name(given: Tensor, stage: str) -> str:
    return str(given) if isinstance(given, Path) else stage


def _visible(folder: Path) -> list[Path]:
    entries = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return [path for path in entries if path.is_dir() or not _is_no_result(path)]


def _is_no_result(path: Path) -> bool:
    return path.suffix.lower() in _NO_RESULTS


def _not_understood(path: Path, why: str) -> str:
    return f"{path}: not understood, since {why}; rename it, or move it out of the port's folder"
