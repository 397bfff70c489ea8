"""Write one case of the conformance kit to its folder, and describe it for the kit's manifest.

The kit is a set of test cases for a port, which is another implementation of the YOLOX pipeline.
The manifest is the JSON file that lists the cases. `npyolox.validate.kit.folder.write_kit` calls
`write_case` for each case. A case's folder holds:

    settings.txt    the tested stage of the pipeline and its settings, as a name and value per line
    inputs/         each input array as NAME.npy, NAME.bin and NAME.shape, and any input files
    expected/       each expected array, in the same three forms
    answers/        an empty folder, into which the port under test writes its results

NAME.bin holds only the array's values, for a port that cannot read .npy files. NAME.shape is a line
of text with the number of axes, followed by the length of each axis.
"""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np

from npyolox._base.arrays import Array
from npyolox.validate.kit.case import Case, NamedArrays

# A float from a port passes if its error is at most atol + rtol * |expected|. The tolerances allow
# for a port that does its float32 operations in another order, and so rounds differently. They are
# chosen, not measured.
_FLOAT_TOLERANCES_BY_STAGE = {
    "preprocess": {"atol": 1e-4, "rtol": 0},
    "inference": {"atol": 1e-3, "rtol": 1e-3},
    "sigmoid": {"atol": 1e-6, "rtol": 0},
    "iou": {"atol": 1e-6, "rtol": 0},
    "decode": {"atol": 1e-6, "rtol": 1e-5},
}
_BOX_TOLERANCES = {"atol": 1e-3, "rtol": 1e-6}  # Every stage not listed above gives pixel boxes.
_SCORE_TOLERANCE = 1e-5  # for the confidence of a detection
_INTEGER_TOLERANCES = {"atol": 0, "rtol": 0}


def write_case(case_folder: Path, case: Case) -> dict[str, Any]:
    """Write a case's files into a new folder, and return the case's entry for the manifest."""
    input_specs = _write_arrays(case_folder / "inputs", case.inputs)
    for file_name, file_data in case.files.items():
        (case_folder / "inputs" / file_name).write_bytes(file_data)

    expected_specs = _write_arrays(case_folder / "expected", case.expected or {})
    for array_name, spec in expected_specs.items():
        spec.update(_tolerances(case.stage, array_name, spec["dtype"]))

    (case_folder / "answers").mkdir()
    # The settings may hold a model's file name, which need not be valid UTF-8.
    (case_folder / "settings.txt").write_text(
        _format_settings(case), encoding="utf-8", errors="surrogateescape"
    )
    return {
        "name": case.name,
        "stage": case.stage,
        "rule": case.rule,  # what the case tests, in words, to be shown if a port fails it
        "settings": case.settings,
        "files": list(case.files),
        "inputs": input_specs,
        "expected": expected_specs,
        "error": case.expected is None,  # whether a port must refuse the inputs as invalid
    }


def _write_arrays(folder: Path, arrays: NamedArrays) -> dict[str, dict[str, Any]]:
    """Write the arrays into a new folder, and return the shape and dtype of each one by name."""
    folder.mkdir(parents=True)
    specs = {}
    for name, array in arrays.items():
        stored_array = np.ascontiguousarray(array, _stored_dtype(array))
        # Save to memory first, because np.save on a file does not always report a full disk.
        npy_buffer = io.BytesIO()
        np.save(npy_buffer, stored_array)
        (folder / f"{name}.npy").write_bytes(npy_buffer.getvalue())
        (folder / f"{name}.bin").write_bytes(stored_array.tobytes())
        shape_numbers = [stored_array.ndim, *stored_array.shape]
        shape_line = " ".join(str(number) for number in shape_numbers)
        (folder / f"{name}.shape").write_text(shape_line + "\n")
        specs[name] = {"shape": stored_array.shape, "dtype": stored_array.dtype.name}
    return specs


def _stored_dtype(array: Array) -> str:
    """Return the dtype in which the kit stores an array: uint8, or little-endian float32/int32."""
    if array.dtype == np.uint8:
        return "u1"
    if np.issubdtype(array.dtype, np.floating):
        return "<f4"
    return "<i4"


def _tolerances(stage: str, array_name: str, dtype_name: str) -> dict[str, float]:
    """Return the tolerances that the manifest lists for one expected array."""
    if dtype_name != "float32":
        return dict(_INTEGER_TOLERANCES)
    tolerances = dict(_FLOAT_TOLERANCES_BY_STAGE.get(stage, _BOX_TOLERANCES))
    if array_name == "detections":
        tolerances["score_atol"] = _SCORE_TOLERANCE
    return tolerances


def _format_settings(case: Case) -> str:
    """Return the text of settings.txt, whose lines C can read with ``fscanf(file, "%s %s", ...)``.

    A nested setting gets a dotted name, such as ``preset.conf``. A top-level setting whose value
    is ``None`` is left out.
    """
    lines = [f"stage {case.stage}"]
    for name, value in case.settings.items():
        if isinstance(value, dict):
            for field_name, field_value in value.items():
                lines.append(f"{name}.{field_name} {_format_value(field_value)}")
        elif value is not None:
            lines.append(f"{name} {_format_value(value)}")
    if case.files:
        lines.append(f"file {_format_value(list(case.files))}")
    return "\n".join(lines) + "\n"


def _format_value(value: object) -> str:
    """Format a setting's value as one word, without any whitespace."""
    if isinstance(value, list | tuple):
        return ",".join(str(item) for item in value) or "none"
    if isinstance(value, bool):
        return "1" if value else "0"
    return "_".join(str(value).split())
