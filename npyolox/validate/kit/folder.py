"""Write a conformance kit, and grade a port's answers to it. See docs/vectors.md."""

from __future__ import annotations

import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox._base.files import PathLike, parse_json, read_text
from npyolox._base.outputs import name_file_in_errors
from npyolox.errors import InputError
from npyolox.io.results.readers import as_detections
from npyolox.io.tensors import TENSOR_SUFFIXES, read_tensor, reshape_to_expected
from npyolox.validate.kit.case import Case
from npyolox.validate.kit.selection import Selection
from npyolox.validate.matching import Tolerance, match

FORMAT_VERSION = 1

# stage: (absolute, relative) tolerance of its float results
_TOLERANCES = {
    "preprocess": (1e-4, 0),
    "inference": (1e-3, 1e-3),
    "sigmoid": (1e-6, 0),
    "iou": (1e-6, 0),
    "decode": (1e-6, 1e-5),
}
_PIXELS, _SCORE = (1e-3, 1e-6), 1e-5


class Grade(NamedTuple):
    """The verdict on one case. A stage with no answer at all is ``skipped``."""

    case: str
    verdict: Literal["pass", "fail", "skipped"]
    reason: str = ""


def write_kit(folder: PathLike, cases: Iterable[Case]) -> int:
    """Write the cases into a new or empty folder, all or none, and return how many there are."""
    target = Path(os.path.realpath(folder))
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and may hold answers; choose another")
    target.mkdir(parents=True, exist_ok=True)
    with (
        name_file_in_errors(folder),
        tempfile.TemporaryDirectory(prefix=".kit", dir=target) as draft,
    ):
        entries = [_write_case(Path(draft, case.name), case) for case in cases]
        manifest = {"format": "npyolox-vectors", "version": FORMAT_VERSION, "cases": entries}
        Path(draft, "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
        for name in [*(entry["name"] for entry in entries), "manifest.json"]:
            shutil.move(Path(draft, name), target / name)
    return len(entries)


def check_kit(folder: PathLike, selection: Selection | None = None) -> list[Grade]:
    """Grade the answers against the kit's own expected values, so an old kit stays valid."""
    path = Path(folder, "manifest.json")
    manifest = parse_json(read_text(path), path)
    if not isinstance(manifest, dict) or manifest.get("format") != "npyolox-vectors":
        raise InputError(f"{path} is not a kit's manifest; write one with `npyolox vectors -o DIR`")
    if manifest["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format version {manifest['version']}; upgrade npyolox")
    cases = [
        case
        for case in manifest["cases"]
        if selection is None or selection.keeps(case["stage"], case["settings"])
    ]
    if not cases:
        raise InputError(f"{folder}: none of its cases has that stage, recipe, preset and layout")
    attempted = {
        case["stage"] for case in cases if any(Path(folder, case["name"], "answers").glob("[!.]*"))
    }
    if not attempted:
        raise InputError(f"{folder}: no answers to grade; write them to CASE/answers/NAME.bin")
    grades = []
    for case in cases:
        if case["stage"] not in attempted:
            grades.append(Grade(case["name"], "skipped"))
        elif fault := _fault(Path(folder, case["name"]), case):
            grades.append(Grade(case["name"], "fail", f"{fault} (this case tests: {case['rule']})"))
        else:
            grades.append(Grade(case["name"], "pass"))
    return grades


def _write_case(folder: Path, case: Case) -> dict[str, Any]:
    def write(part: str, arrays: dict[str, Array]) -> dict[str, Any]:
        (folder / part).mkdir(parents=True)
        listed = {}
        for name, given in arrays.items():
            dtype = "u1" if given.dtype == np.uint8 else "<f4" if given.dtype.kind == "f" else "<i4"
            array = np.ascontiguousarray(given, dtype)
            np.save(buffer := io.BytesIO(), array)  # NumPy's own writing hides a full disk
            (folder / part / f"{name}.npy").write_bytes(buffer.getvalue())
            (folder / part / f"{name}.bin").write_bytes(array.tobytes())
            sides = " ".join(map(str, (array.ndim, *array.shape)))
            (folder / part / f"{name}.shape").write_text(sides + "\n")
            listed[name] = {"shape": array.shape, "dtype": array.dtype.name}
        return listed

    inputs, expected = write("inputs", case.inputs), write("expected", case.expected or {})
    write("answers", {})
    settings = "".join(f"{name} {value}\n" for name, value in _flat(case).items())
    (folder / "settings.txt").write_text(settings, encoding="utf-8", errors="surrogateescape")
    for name, data in case.files.items():
        (folder / "inputs" / name).write_bytes(data)
    for name, spec in expected.items():
        exact = spec["dtype"] != "float32"
        spec["atol"], spec["rtol"] = (0, 0) if exact else _TOLERANCES.get(case.stage, _PIXELS)
        if name == "detections":
            spec["score_atol"] = _SCORE
    return {
        "name": case.name,
        "stage": case.stage,
        "rule": case.rule,
        "settings": case.settings,
        "files": list(case.files),
        "inputs": inputs,
        "expected": expected,
        "error": case.expected is None,
    }


def _flat(case: Case) -> dict[str, object]:
    """Return a case's settings as single words, for ``fscanf(file, "%s %s", name, value)``."""

    def word(value: object) -> object:
        if isinstance(value, list | tuple):
            return ",".join(map(str, value)) or "none"
        return int(value) if isinstance(value, bool) else "_".join(str(value).split())

    flat: dict[str, object] = {"stage": case.stage}
    for name, value in case.settings.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{field}": word(own) for field, own in value.items()})
        elif value is not None:
            flat[name] = word(value)
    if case.files:
        flat["file"] = word(list(case.files))
    return flat


def _fault(folder: Path, case: dict[str, Any]) -> str | None:
    refused = (folder / "answers" / "error.txt").exists()
    if refused != case["error"]:
        return (
            "it refused valid input" if refused else "it must refuse, by writing answers/error.txt"
        )
    for name, spec in case["expected"].items():
        files = [
            path
            for suffix in TENSOR_SUFFIXES
            if (path := folder / "answers" / f"{name}{suffix}").exists()
        ]
        if not files:
            return f"no answers/{name}.bin or .npy"
        try:
            answer = read_tensor(files[0], np.dtype(spec["dtype"]).newbyteorder("<"))
            if fault := _difference(answer, read_tensor(folder / "expected" / f"{name}.npy"), spec):
                return f"{name}: {fault}"
        except InputError as error:
            return str(error)
    return None


def _difference(answer: Array, expected: Array, spec: dict[str, Any]) -> str | None:
    if answer.size != expected.size:
        return f"expected {expected.size} values, got {answer.size}"
    answer = reshape_to_expected(answer, expected.shape, "the answer").astype(np.float64)
    if "score_atol" in spec:  # rows may come in any order
        pixels = spec["atol"] + spec["rtol"] * abs(expected).max(initial=0)
        pairs = match(
            as_detections(expected), as_detections(answer), Tolerance(pixels, spec["score_atol"])
        )
        return None if pairs.complete else f"no row matches {expected[pairs.missing[0]].tolist()}"
    wrong = np.argwhere(~np.isclose(answer, expected, spec["rtol"], spec["atol"]))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return (
        f"{len(wrong)} values differ; at {list(at)} expected {expected[at]:.7g}, got "
        f"{answer[at]:.7g}"
    )
