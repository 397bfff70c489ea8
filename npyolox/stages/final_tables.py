"""Read the outputs of a model that has NMS built in.

Such a model returns tables of final detections, with one row for each detection. Exporters spread
the columns over the outputs in different ways, so the functions here take a string, ``columns``,
that says where each column is. In that string, ``/`` separates the outputs, ``:`` separates the
columns of one output, and ``-`` marks a column or an output that is ignored. For example,
``x1:y1:x2:y2:score/class`` describes two outputs of shapes ``[B, K, 5]`` and ``[B, K]``, where
``B`` is the batch size and ``K`` the number of rows.

`npyolox.stages.output_structure` uses this module to check the shapes of the outputs, and
`npyolox.stages.heads` uses it to read their values.
"""

from __future__ import annotations

from collections.abc import Sequence

from npyolox._base.arrays import Array

# Every one of these columns must occur exactly once among the outputs.
FINAL_COLUMNS = ("x1", "y1", "x2", "y2", "score", "class")
_IGNORED = "-"


def shapes_match_columns(shapes: Sequence[tuple[int, ...]], columns: str) -> bool:
    """Return whether outputs of these shapes can be the tables that ``columns`` describes."""
    names_per_output = _parse_columns(columns)
    if len(names_per_output) != len(shapes):
        return False
    used_names = [name for names in names_per_output for name in names if name != _IGNORED]
    if sorted(used_names) != sorted(FINAL_COLUMNS):
        return False

    column_shape = _find_column_shape(shapes, names_per_output)
    if len(column_shape) not in (1, 2):
        return False
    for shape, names in zip(shapes, names_per_output, strict=True):
        if names == [_IGNORED]:
            continue
        is_table = shape == (*column_shape, len(names))
        is_single_column = len(names) == 1 and shape == column_shape
        if not (is_table or is_single_column):
            return False
    return True


def read_columns(outputs: list[Array], columns: str) -> dict[str, Array]:
    """Return the ``[B, K]`` values of each column in `FINAL_COLUMNS`, by name.

    The shapes of the outputs must have passed `shapes_match_columns`. Outputs without a batch axis
    are read as a batch of one image.
    """
    names_per_output = _parse_columns(columns)
    column_shape = _find_column_shape([output.shape for output in outputs], names_per_output)
    if len(column_shape) == 1:
        column_shape = (1, *column_shape)

    values_by_name = {}
    for output, names in zip(outputs, names_per_output, strict=True):
        for column_index, name in enumerate(names):
            if name != _IGNORED:
                table = output.reshape(*column_shape, len(names))
                values_by_name[name] = table[..., column_index]
    return values_by_name


def _parse_columns(columns: str) -> list[list[str]]:
    """Split text such as ``x1:y1:x2:y2:score/class`` into the column names of each output."""
    return [output_columns.split(":") for output_columns in columns.split("/")]


def _find_column_shape(
    shapes: Sequence[tuple[int, ...]], names_per_output: list[list[str]]
) -> tuple[int, ...]:
    """Return the shape of one column: ``(B, K)``, or ``(K,)`` if the outputs have no batch axis.

    This is the shape of the output that holds the boxes, without its last axis (the columns).
    """
    box_output_index = ["x1" in names for names in names_per_output].index(True)
    return shapes[box_output_index][:-1]
