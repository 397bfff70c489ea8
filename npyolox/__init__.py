"""Everything around a YOLOX network, in NumPy. Start with `reference`: the rules on one page.

A folder imports only those that are listed before it:

    _base/        array checks, optional imports, the CPU count, safe writing of files
    conventions/  recipes, presets, layouts and class names, as frozen data
    ops/          the maths, made fast
    photos/       image files, read into upright RGB
    io/           sources, video, names, tensors and result files
    stages/       preprocess and postprocess, for any runtime
    render/       boxes on a photo
    model/        an ONNX file: its session, and how it is fed and read
    deploy/       Detector, streams, jobs and prepare
    validate/     compare, the conformance kit and evaluate
    profiling/    where the time goes
    testing/      helpers for ports in Python
    cli/          a file for each command

The public names are listed in ``__init__.pyi``. Each is imported on first use, so the stages
need nothing but NumPy and the command line starts at once.
"""

import ast
import importlib
from pathlib import Path

__version__ = "0.3.0"

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'npyolox' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
