"""Generate docs/api.md from the docstrings of the public functions and classes.

Run ``python docs/write_api.py`` after changing a public signature or docstring. A test in
``tests/test_docs.py`` fails while the page is out of date.

Signatures are read from the source code with `ast`, so that annotations and default values appear
as they are written.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from pathlib import Path

import npyolox
import npyolox.testing

Definition = ast.FunctionDef | ast.ClassDef

API_PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Made from the docstrings by `python docs/write_api.py`. `Array` is a NumPy array, and a `Shape` is
(height, width). Four words have a special meaning:

- A [recipe](rules.md#from-a-photo-to-a-tensor) says how a photo becomes the input tensor.
- A [layout](models.md#any-export) says how a model arranges its predictions in its output tensors.
- A [preset](rules.md#presets) says which boxes are kept: it sets the thresholds and the NMS.
- A [tap](detecting.md#taps) is a callback that sees, and may replace, the result of each stage of
  detection.

The dicts `RECIPES`, `LAYOUTS` and `PRESETS` hold the built-in recipes, layouts and presets by name.
`Stage` is the type of the stage names that a tap receives.
"""
# Signatures omit these parameters, because a caller does not pass them. The Hypothesis library
# passes `draw` to the test data generators in `npyolox.testing`.
IMPLICIT_PARAMETERS = ("self", "cls", "draw")
MAX_SIGNATURE_WIDTH = 96  # in characters


def render_page() -> str:
    """Return the Markdown text of the page, with a section for each public function and class."""
    sections = [INTRODUCTION]
    for package in [npyolox, npyolox.testing]:
        for name in sorted(package.__all__, key=str.lower):
            public_object = getattr(package, name)
            if inspect.isfunction(public_object):
                body = render_function(find_definition(public_object, name), name)
            elif inspect.isclass(public_object):
                body = render_class(find_definition(public_object, name))
            else:
                continue  # INTRODUCTION describes the constants and the type alias `Stage`
            sections.append(f"## {package.__name__}.{name}\n\n{body}")
    return "\n".join(sections)


def find_definition(public_object: object, name: str) -> Definition:
    """Return the syntax tree of a function or class, from the module that defines it."""
    module_tree = ast.parse(inspect.getsource(inspect.getmodule(public_object)))
    (definition,) = [
        node for node in module_tree.body if isinstance(node, Definition) and node.name == name
    ]
    return definition


def render_function(function: ast.FunctionDef, display_name: str) -> str:
    return render_code_block(format_signature(function, display_name), function)


def render_class(definition: ast.ClassDef) -> str:
    """Return a code block for the class, and one for each public method that has a docstring."""
    # An overloaded method is defined several times. The dict keeps the last definition, which is
    # the implementation.
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    if "__init__" in methods:
        declaration = format_signature(methods["__init__"], definition.name)
    else:
        declaration = f"class {definition.name}"

    blocks = [render_code_block(declaration, definition)]
    for method_name, method in methods.items():
        is_public = method_name == "__call__" or not method_name.startswith("_")
        if is_public and ast.get_docstring(method):
            blocks.append(render_function(method, f"{definition.name}.{method_name}"))
    return "\n".join(blocks)


def format_signature(function: ast.FunctionDef, display_name: str) -> str:
    """Return a function's signature as a caller sees it. A property is shown by its name alone."""
    decorators = [ast.unparse(decorator) for decorator in function.decorator_list]
    if "property" in decorators:
        return display_name

    parameters = function.args
    parameters.args = [
        parameter for parameter in parameters.args if parameter.arg not in IMPLICIT_PARAMETERS
    ]
    signature = f"{display_name}({ast.unparse(parameters)})"
    if function.name != "__init__":
        signature += f" -> {ast.unparse(function.returns)}"
    return textwrap.fill(signature, MAX_SIGNATURE_WIDTH, subsequent_indent=" " * 8)


def render_code_block(declaration: str, definition: Definition) -> str:
    """Return a Markdown code block with the declaration line, and the docstring below it."""
    docstring = ast.get_docstring(definition).replace("``", "`")
    indented_docstring = textwrap.indent(docstring, " " * 4)
    return f"```text\n{declaration}\n\n{indented_docstring}\n```\n"


if __name__ == "__main__":
    API_PAGE.write_text(render_page(), encoding="utf-8")
