"""npyolox implements everything around a YOLOX network in NumPy.

To detect objects, use `Detector`. To learn how pre- and post-processing work, read
`npyolox.reference`, which states all the rules in one short file of plain code.

The package has these folders. Each folder imports only from the folders listed before it.

    _base/        argument checks, optional imports, the CPU count, and safe writing of files
    conventions/  class names, and three kinds of settings: a "recipe" for pre-processing, a
                  "layout" for the arrangement of a model's outputs, and a "preset" for
                  post-processing
    ops/          fast implementations of the maths, such as resizing, decoding and NMS
    photos/       reading image files into upright RGB arrays
    io/           finding input files; reading video, class names and tensors; result formats
    stages/       `preprocess` and `postprocess`, which work with any inference runtime
    render/       drawing boxes on a photo
    model/        loading and running an ONNX model, and recognising its recipe and layout
    deploy/       `Detector`, streaming, batch jobs, and optimising a model with `prepare`
    validate/     checking a user's own implementation of YOLOX pre- and post-processing, with
                  `compare` or with test cases; measuring accuracy with `evaluate`
    profiling/    timing each step of a detection
    testing/      helpers for checking a user's own implementation in Python tests
    cli/          the command line, with one file for each command

The public names are listed in ``__init__.pyi``. Each name is imported when it is first used, so
that the command line starts quickly and `preprocess` and `postprocess` need only NumPy.
"""

import ast
import importlib
from pathlib import Path

__version__ = "0.3.0"


def _read_public_names() -> dict[str, str]:
    """Map each name that ``__init__.pyi`` imports to the module that it is imported from."""
    stub = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
    module_by_name = {}
    for statement in stub.body:
        if isinstance(statement, ast.ImportFrom):
            for imported in statement.names:
                module_by_name[imported.name] = statement.module
    return module_by_name


_MODULE_BY_PUBLIC_NAME = _read_public_names()
__all__ = sorted(_MODULE_BY_PUBLIC_NAME)


def __getattr__(name: str) -> object:
    """Import a public name on first use. Python calls this function for any missing attribute."""
    if name not in _MODULE_BY_PUBLIC_NAME:
        raise AttributeError(f"module 'npyolox' has no attribute {name!r}")
    module = importlib.import_module(_MODULE_BY_PUBLIC_NAME[name])
    value = getattr(module, name)
    globals()[name] = value  # Later uses find the name without calling this function.
    return value


def __dir__() -> list[str]:
    """List the module's attributes, including the public names that are not imported yet."""
    return sorted({*globals(), *__all__})
