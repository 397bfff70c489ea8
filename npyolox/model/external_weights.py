"""Read the weights that an ONNX model keeps in separate files.

The onnx package has its own loader for such files, but that loader refuses symbolic links. It
therefore cannot read from model caches such as Hugging Face's, where every file is a link.

onnx is slow to import, so `ModelFile.read` imports this module only if a model may have external
weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from npyolox.errors import ModelError


def embed_external_weights(data: bytes, model_folder: Path) -> tuple[bytes, list[Path]]:
    """Return the model's bytes with all weights inside, and the paths of the weight files."""
    try:
        model = onnx.load_from_string(data)
    except DecodeError:
        return data, []  # The error is reported when onnxruntime fails to load the same bytes.

    file_names = set()
    for tensor in _all_tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            file_names.add(_embed_tensor(tensor, model_folder))
    if not file_names:
        return data, []
    return model.SerializeToString(), [model_folder / name for name in sorted(file_names)]


def _embed_tensor(tensor: onnx.TensorProto, model_folder: Path) -> str:
    """Copy a tensor's values from their file into the tensor, and return that file's name."""
    reference: dict[str, str] = {entry.key: entry.value for entry in tensor.external_data}
    file_name = reference.get("location", "")
    relative_path = Path(file_name)
    try:
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise ValueError("the path leads outside the model's folder")
        length = int(reference.get("length", -1))  # -1 reads to the end of the file.
        with (model_folder / relative_path).open("rb") as file:
            file.seek(int(reference.get("offset", 0)))
            tensor.raw_data = file.read(length)
        if len(tensor.raw_data) < length:
            raise ValueError("the file is truncated")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ModelError(
            f"the external weights in {relative_path} cannot be read ({cause}); put the complete "
            "file beside the model"
        ) from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return file_name


def _all_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and tensor attributes of a graph and of its subgraphs."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            # `t` is the attribute's tensor and `g` is its subgraph. Each is empty if it is not set.
            yield attribute.t
            yield from _all_tensors(attribute.g)
