"""Small tools for walking and editing an ONNX graph. It is slow to import, so do that on use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from npyolox._base.arrays import Array
from npyolox.errors import ModelError


class Graph:
    """A copy of a model, to edit. `finish` returns the result."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.proto = self.model.graph
        self.nodes = list(self.proto.node)
        self.makers = {name: node for node in self.nodes for name in node.output}
        self._constants = {tensor.name: tensor for tensor in self.proto.initializer}
        for node in self.nodes:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
        inputs = [port for port in self.proto.input if port.name not in self._constants]
        self.image = max(inputs, key=lambda port: len(port.type.tensor_type.shape.dim))

    @property
    def opset(self) -> int:
        imports = self.model.opset_import
        return max(int(own.version) for own in imports if own.domain in ("", "ai.onnx"))

    def constant(self, name: str) -> Array | None:
        """Return a tensor's value, if it is a constant."""
        return (
            onnx.numpy_helper.to_array(self._constants[name]) if name in self._constants else None
        )

    def fresh(self, hint: str) -> str:
        """Return a tensor name that is not in use."""
        while hint in self.makers or hint in self._constants:
            hint += "_"
        return hint

    def add_constant(self, hint: str, value: Array) -> str:
        """Add a constant and return its name."""
        tensor = onnx.numpy_helper.from_array(value, self.fresh(hint))
        self.proto.initializer.append(tensor)
        self._constants[tensor.name] = tensor
        return str(tensor.name)

    def add(self, op: str, inputs: Iterable[str], hint: str, **attributes: object) -> str:
        """Add a node with one output and return that output's name."""
        node = onnx.helper.make_node(op, list(inputs), [self.fresh(hint)], **attributes)  # type: ignore[arg-type]
        self.makers[node.output[0]] = node
        return str(node.output[0])

    def set_outputs(self, names: Iterable[str]) -> None:
        """Make these tensors the outputs. Their types are left to the runtime."""
        del self.proto.output[:]
        self.proto.output.extend(onnx.ValueInfoProto(name=name) for name in names)

    def upstream(
        self, names: Iterable[str], stop: Callable[[onnx.NodeProto], bool] = lambda node: False
    ) -> list[onnx.NodeProto]:
        """Return the nodes that these tensors depend on, in an order in which they can run.

        A node for which ``stop`` is true is included, but not what it reads.
        """
        ordered: list[onnx.NodeProto] = []
        seen: set[int] = set()
        stack = [(name, False) for name in reversed(list(names))]
        while stack:
            name, ready = stack.pop()
            node = self.makers.get(name) if name else None
            if node is not None and ready:
                ordered.append(node)
            elif node is not None and id(node) not in seen:
                seen.add(id(node))
                stack.append((name, True))
                stack += [] if stop(node) else [(read, False) for read in reads(node)][::-1]
        return ordered

    def finish(self) -> onnx.ModelProto:
        """Return the model, sorted and without what its outputs do not need."""
        outputs = [port.name for port in self.proto.output]
        nodes = self.upstream(outputs)
        used = {self.image.name, *outputs, *(name for node in nodes for name in reads(node))}
        edited = onnx.ModelProto()
        edited.CopyFrom(self.model)
        graph = edited.graph
        for field in ("node", "initializer", "input", "value_info"):
            graph.ClearField(field)
        graph.node.extend(nodes)
        graph.initializer.extend(tensor for tensor in self.proto.initializer if tensor.name in used)
        graph.input.extend(port for port in self.proto.input if port.name in used)
        edited.ir_version = max(edited.ir_version, 4)  # before it, every constant is an input
        return edited


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the tensors that a node reads, also from within its branches."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from reads(inner)


def attributes(node: onnx.NodeProto) -> dict[str, object]:
    """Return a node's attributes as Python values."""
    return {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}


def join_external_weights(data: bytes, folder: Path) -> tuple[bytes, list[Path]]:
    """Return a model with the weights of its other files inside it, and those files."""
    try:
        model = onnx.load_from_string(data)
    except DecodeError:
        return data, []  # the runtime will say what it is
    names = {
        entry.value
        for tensor in _tensors(model.graph)
        for entry in tensor.external_data
        if entry.key == "location" and tensor.data_location == onnx.TensorProto.EXTERNAL
    }
    if not names:
        return data, []
    # Caches such as Hugging Face's link to their files, and onnx refuses to follow a link.
    for tensor in _tensors(model.graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _load_weights(tensor, folder)
    return model.SerializeToString(), [folder / name for name in sorted(names)]


def _load_weights(tensor: onnx.TensorProto, folder: Path) -> None:
    place = {entry.key: entry.value for entry in tensor.external_data}
    name = Path(place.get("location", ""))
    try:
        if name.is_absolute() or ".." in name.parts:
            raise ValueError("it lies outside the model's folder")
        with (folder / name).open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            tensor.raw_data = file.read(length := int(place.get("length", -1)))
        if len(tensor.raw_data) < length:
            raise ValueError("it is cut short")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ModelError(
            f"its external weights file must lie beside it, whole ({name}: {cause})"
        ) from error
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            yield attribute.t
            yield from _tensors(attribute.g)
