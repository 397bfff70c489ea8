"""Other exporters' layouts, derived by editing a model's graph. Nothing here uses npyolox."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Export:
    """A model cut after its prediction layers, with no metadata and meaningless tensor names."""

    def __init__(self, path, classes=None):
        self.model = onnx.load(path)
        self.graph = graph = self.model.graph
        self.names = (f"t{number}" for number in itertools.count())
        self.size = graph.input[0].type.tensor_type.shape.dim[2].dim_value
        makers = {node.output[0]: node for node in graph.node}

        def conv(name):
            node = makers.get(name)
            node = makers.get(node.input[0]) if node and node.op_type == "Sigmoid" else node
            return node if node and node.op_type == "Conv" else None

        joins = [
            n
            for n in graph.node
            if n.op_type == "Concat" and len(n.input) == 3 and all(map(conv, n.input))
        ]
        layers = [[conv(name) for name in join.input] for join in joins]
        self.levels = [
            [layer.output[0] for layer in level] for level in layers
        ]  # box, objectness, class
        bias = next(tensor for tensor in graph.initializer if tensor.name == layers[0][2].input[2])
        self.classes = classes or bias.dims[0]
        for level in self.levels if classes else ():
            # The model's own classes, cut short or followed by some that never occur.
            own = np.arange(classes) < bias.dims[0]
            picked = self.op("Gather", level[2], np.arange(classes) * own, axis=1)
            level[2] = picked if own.all() else self.op("Sub", picked, 30.0 * ~own[:, None, None])
        self.strides, self.more_inputs = [8, 16, 32], []

    def op(self, kind, *inputs, **attributes):
        names = [name if isinstance(name, str) else self.constant(name) for name in inputs]
        self.graph.node.append(helper.make_node(kind, names, [next(self.names)], **attributes))
        return self.graph.node[-1].output[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype("f4") if array.dtype.kind == "f" else array
        self.graph.initializer.append(numpy_helper.from_array(array, next(self.names)))
        return self.graph.initializer[-1].name

    def parts(self, order=(0, 1, 2), sigmoid=False):
        return [
            [self.op("Sigmoid", level[i]) if sigmoid and i else level[i] for i in order]
            for level in self.levels
        ]

    def maps(self, order=(0, 1, 2), sigmoid=False):
        return [self.op("Concat", *parts, axis=1) for parts in self.parts(order, sigmoid)]

    def nhwc(self, names):
        return [self.op("Transpose", name, perm=[0, 2, 3, 1]) for name in names]

    def flat(self, sigmoid=True):
        rows = [self.op("Reshape", name, [0, 0, -1]) for name in self.maps(sigmoid=sigmoid)]
        return self.op("Transpose", self.op("Concat", *rows, axis=2), perm=[0, 2, 1])

    def scrambled(self):
        rows = [self.op("Reshape", name, [0, -1, 5 + self.classes]) for name in self.maps()]
        return self.op("Concat", *rows, axis=1)

    def decoded_parts(self):
        rows = self.flat()
        cells = np.array(
            [
                (x, y, s)
                for s in self.strides
                for y in range(self.size // s)
                for x in range(self.size // s)
            ],
            float,
        )
        xy, wh, scores = (
            self.op("Slice", rows, [a], [b], [2]) for a, b in ((0, 2), (2, 4), (4, 9999))
        )
        centre = self.op("Mul", self.op("Add", xy, cells[:, :2]), cells[:, 2:])
        return centre, self.op("Mul", self.op("Exp", wh), cells[:, 2:]), scores

    def corners_and_scores(self):
        centre, size, scores = self.decoded_parts()
        half = self.op("Mul", size, 0.5)
        boxes = self.op(
            "Concat", self.op("Sub", centre, half), self.op("Add", centre, half), axis=2
        )
        objectness, classes = (
            self.op("Slice", scores, [a], [b], [2]) for a, b in ((0, 1), (1, 9999))
        )
        return boxes, self.op("Mul", objectness, classes)

    def suppressed(self, columns, boxes, scores, iou=0.6):
        """Return a [K, n] table of all labels after NMS."""
        by_class = self.op("Transpose", scores, perm=[0, 2, 1])
        kept = self.op("NonMaxSuppression", boxes, by_class, [100], [iou], [0.1])
        numbers = self.op("Cast", kept, to=TensorProto.FLOAT)
        parts = {
            "item": self.op("Gather", numbers, [0], axis=1),
            "class": self.op("Gather", numbers, [1], axis=1),
            "score": self.op("Reshape", self.op("GatherND", by_class, kept), [-1, 1]),
            "box": self.op("GatherND", boxes, self.op("Gather", kept, [0, 2], axis=1)),
        }
        parts["yxyx"] = self.op("Gather", parts["box"], [1, 0, 3, 2], axis=1)
        return self.op("Concat", *(parts[name] for name in columns.split()), axis=1)

    def table(self, columns, shape=None):
        table = self.suppressed(columns, *self.corners_and_scores())
        return [self.op("Reshape", table, shape) if shape else table]

    def count(self, table):
        return self.op(
            "Cast", self.op("Gather", self.op("Shape", table), [0]), to=TensorProto.INT32
        )

    def mmyolo_nms(self):
        (table,) = self.table("box score class")
        table = self.op("Concat", table, [[0.0, 0, 0, 0, 0, -1]], axis=0)
        rows = self.op("Reshape", table, [1, -1, 6])
        boxes, scores, labels = (self.op("Gather", rows, i, axis=2) for i in ([0, 1, 2, 3], 4, 5))
        count = self.op("Reshape", self.count(table), [1, 1])
        return [count, boxes, scores, self.op("Cast", labels, to=TensorProto.INT32)]

    def paddle(self, nms=True):
        """One layer predicts box and objectness, and its bias is a node of its own."""
        values = {own.name: numpy_helper.to_array(own) for own in self.graph.initializer}
        for level in self.levels:
            pair = [next(n for n in self.graph.node if n.output[0] == name) for name in level[:2]]
            weights, bias = (np.concatenate([values[n.input[i]] for n in pair]) for i in (1, 2))
            both = self.op("Add", self.op("Conv", pair[0].input[0], weights), bias[:, None, None])
            level[:2] = (self.op("Slice", both, [a], [b], [1]) for a, b in ((0, 4), (4, 5)))
        self.more_inputs = [
            helper.make_tensor_value_info("scale_factor", TensorProto.FLOAT, [1, 2])
        ]
        boxes, scores = self.corners_and_scores()
        boxes = self.op("Div", boxes, self.op("Gather", "scale_factor", [1, 0, 1, 0], axis=1))
        scores = self.op("Sqrt", scores)
        if not nms:
            return [boxes, self.op("Transpose", scores, perm=[0, 2, 1])]
        table = self.suppressed("class score box", boxes, scores)
        return [table, self.count(table)]

    def fed(self, build, shape=None):
        """Put nodes before the network."""
        inner, outer, count = self.graph.input[0].name, next(self.names), len(self.graph.node)
        self.graph.node.append(helper.make_node("Identity", [build(outer)], [inner]))
        nodes = [*self.graph.node[count:], *self.graph.node[:count]]
        self.graph.ClearField("node")
        self.graph.node.extend(nodes)
        shape = shape or [1, 3, self.size, self.size]
        self.graph.input[0].CopyFrom(helper.make_tensor_value_info(outer, TensorProto.FLOAT, shape))
        return self

    def wanting(self, channels, normalization):
        """Make a network that takes BGR at 0..255 take another input."""
        mean, deviation = np.array(
            {
                "none": [[0, 0, 0], [1, 1, 1]],
                "unit": [[0, 0, 0], [255, 255, 255]],
                "imagenet": [[103.53, 116.28, 123.675], [57.375, 57.12, 58.395]],
            }[normalization],
            float,
        )[..., None, None]

        def build(image):
            bgr = self.op("Gather", image, [2, 1, 0], axis=1) if channels == "rgb" else image
            return self.op("Add", self.op("Mul", bgr, deviation), mean)

        return self.fed(build)

    def without_focus(self, shape):
        """Take what the first convolution reads as the input, at any (height, width)."""
        stem = next(node for node in self.graph.node if node.op_type == "Conv")
        stem.input[0] = self.graph.input[0].name
        sides = self.graph.input[0].type.tensor_type.shape.dim
        sides[1].dim_value, sides[2].dim_value, sides[3].dim_value = 12, *(n // 2 for n in shape)
        resizes = [node for node in self.graph.node if node.op_type == "Resize"]
        for node, stride in zip(resizes, (16, 8), strict=True):
            channels = 128 if stride == 16 else 64
            sizes = self.constant([1, channels, *(-(-side // stride) for side in shape)])
            node.input[1:] = *(self.constant(np.zeros(0)) for _ in range(2)), sizes
        return self

    def mmdeploy(self):
        boxes, scores = self.corners_and_scores()
        best = self.op("Equal", self.op("ArgMax", scores, axis=2), np.arange(self.classes))
        by_class = self.op("Transpose", self.op("Where", best, scores, 0.0), perm=[0, 2, 1])
        kept = self.op("NonMaxSuppression", boxes, by_class, [100], [0.45], [0.01])
        anchors = self.op("Gather", kept, 2, axis=1)
        table = self.op("Concat", boxes, self.op("ReduceMax", scores, axes=[2]), axis=2)
        dets = self.op(
            "Concat", self.op("Gather", table, anchors, axis=1), np.zeros((1, 1, 5)), axis=1
        )
        labels = self.op(
            "Reshape", self.op("Concat", self.op("Gather", kept, 1, axis=1), [0], axis=0), [1, -1]
        )
        return [dets, labels]

    def p6(self):
        """Add a level at stride 64 that finds nothing."""
        box, objectness, classes = (
            self.op("AveragePool", name, kernel_shape=[2, 2], strides=[2, 2])
            for name in self.levels[-1]
        )
        self.levels.append([box, self.op("Sub", objectness, 40.0), classes])
        self.strides.append(64)
        return self

    def with_input(self, kind=TensorProto.FLOAT, shape=None, nhwc=False):
        inner, shape = self.graph.input[0].name, shape or [1, 3, self.size, self.size]
        outer, cast = next(self.names), next(self.names)
        order = [0, 2, 3, 1] if nhwc else [0, 1, 2, 3]
        self.graph.node.insert(
            0, helper.make_node("Transpose", [cast], [inner], perm=np.argsort(order).tolist())
        )
        self.graph.node.insert(0, helper.make_node("Cast", [outer], [cast], to=TensorProto.FLOAT))
        self.graph.input[0].CopyFrom(
            helper.make_tensor_value_info(outer, kind, [shape[axis] for axis in order])
        )
        return self

    def save(self, path, outputs, **options):
        graph, needed, nodes = self.graph, set(outputs), []
        for node in reversed(graph.node):
            if needed & set(node.output):
                needed |= set(node.input)
                nodes.append(node)
        names = {name: name and f"x{number}" for number, name in enumerate(sorted(needed))}
        names.update((port.name, port.name) for port in self.more_inputs)
        weights = [tensor for tensor in graph.initializer if tensor.name in needed]
        for number, node in enumerate(nodes):
            node.name = f"n{number}"
            node.input[:], node.output[:] = (
                [names[n] for n in node.input],
                [names[n] for n in node.output],
            )
        for named in (*weights, graph.input[0]):
            named.name = names[named.name]
        ports = [onnx.ValueInfoProto(name=names[name]) for name in outputs]
        graph = helper.make_graph(
            nodes[::-1], "export", [*self.more_inputs, graph.input[0]], ports, weights
        )
        onnx.save(
            helper.make_model(graph, ir_version=7, opset_imports=self.model.opset_import),
            path,
            **options,
        )
        return path


def chain(lists):
    return [name for names in lists for name in names]


# name: (the layout that must be recognised, the export's outputs)
LAYOUTS = {
    "heads": ("heads", lambda e: e.maps()),
    "coarsest-first": ("heads", lambda e: e.maps()[::-1]),
    "megvii": ("megvii", lambda e: [e.flat()]),
    "decoded": ("decoded", lambda e: [e.op("Concat", *e.decoded_parts(), axis=2)]),
    "flat-logits": ("flat-logits", lambda e: [e.flat(sigmoid=False)]),
    "rknn": ("rknn", lambda e: e.maps(sigmoid=True)),
    "vitis": ("vitis", lambda e: e.with_input(nhwc=True).nhwc(e.maps())),
    "mmyolo": ("mmyolo", lambda e: e.maps((2, 0, 1))),
    "mmdet": ("mmdet", lambda e: chain(e.parts((2, 0, 1)))),
    "mmdet-by-kind": ("mmdet", lambda e: chain(zip(*e.parts((2, 0, 1)), strict=True))),
    "hailo": ("hailo", lambda e: e.nhwc(chain(e.parts(sigmoid=True)[::-1]))),
    "mmdeploy": ("mmdeploy", Export.mmdeploy),
    "scrambled": ("scrambled", lambda e: [e.scrambled()]),
    "p6-heads": ("heads", lambda e: e.p6().maps()),
    "p6-flat": ("megvii", lambda e: [e.p6().flat()]),
    "batch-of-3": ("megvii", lambda e: [e.with_input(shape=[3, 3, e.size, e.size]).flat()]),
    "dynamic-batch": ("heads", lambda e: e.with_input(shape=["n", 3, e.size, e.size]).maps()),
}


def derive(source, name, folder, classes=None):
    export = Export(source, classes)
    return export.save(folder / f"{name}-{classes}.onnx", LAYOUTS[name][1](export))


def constant_model(path, shapes, input_shape=(1, 3, 64, 64), value=0.0):
    """A model with outputs of any shape, which only pretends to look at its input."""
    nodes = [helper.make_node("Identity", [f"c{i}"], [f"y{i}"]) for i in range(len(shapes))]
    values = [
        numpy_helper.from_array(np.full(shape, value, "f4"), f"c{i}")
        for i, shape in enumerate(shapes)
    ]
    ports = [onnx.ValueInfoProto(name=node.output[0]) for node in nodes]
    image = helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)
    graph = helper.make_graph(nodes, "constant", [image], ports, values)
    onnx.save(
        helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)]), path
    )
    return path
