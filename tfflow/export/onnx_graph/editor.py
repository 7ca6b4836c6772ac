"""Node-by-node rewriting of an ONNX graph without control flow."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx

type Shape = tuple[int, ...]
type Node = onnx.NodeProto
type Rule = Callable[[GraphEditor, Node], Sequence[str] | None]  # returns the tensors that replace the node's outputs


def get_attributes(node: Node) -> dict[str, Any]:
    """Returns the attributes that `node` sets, by name."""
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


class GraphEditor:
    """What a `Rule` reads the graph through, and adds nodes with.

    Attributes:
        shapes: The static shapes, by tensor name.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {constant.name: constant for constant in graph.initializer}
        self.shapes: dict[str, Shape] = {name: tuple(constant.dims) for name, constant in self._constants.items()}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor_type = value.type.tensor_type
            if tensor_type.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor_type.shape.dim):
                self.shapes[value.name] = tuple(dim.dim_value for dim in tensor_type.shape.dim)
        self._unused_names = (name for index in itertools.count() if (name := f"r{index}") not in self.shapes)
        self._constant_names: dict[bytes, str] = {}
        self._producers: dict[str, Node] = {}
        self._reshapes: dict[tuple[str, Shape], str] = {}
        self._nodes: list[Node] = []

    def get_producer(self, tensor: str, op_type: str) -> Node | None:
        """Returns the node that computes `tensor`, if it has the type `op_type`."""
        node = self._producers.get(tensor)
        return node if node and node.op_type == op_type else None

    def get_constant(self, tensor: str) -> np.ndarray:
        """Returns the value of an initializer."""
        return np.asarray(onnx.numpy_helper.to_array(self._constants[tensor]))

    def get_unreshaped(self, tensor: str) -> str:
        """Returns the tensor of which `tensor` is a Reshape, or else `tensor`."""
        reshape = self.get_producer(tensor, "Reshape")
        return reshape.input[0] if reshape else tensor

    def add_constant(self, value: npt.ArrayLike, dtype: npt.DTypeLike = np.int64) -> str:
        """Adds an initializer, unless an equal one has been added, and returns its name."""
        constant = onnx.numpy_helper.from_array(np.asarray(value, dtype))
        key = constant.SerializeToString()
        if key not in self._constant_names:
            constant.name = self._constant_names[key] = next(self._unused_names)
            self._graph.initializer.append(constant)
            self._constants[constant.name] = constant
            self.shapes[constant.name] = tuple(constant.dims)
        return self._constant_names[key]

    def add_node(self, op_type: str, inputs: Sequence[str], *shapes: Sequence[int], **attributes: Any) -> list[str]:
        """Adds a node whose outputs have the `shapes`, and returns their names."""
        outputs = [next(self._unused_names) for _ in shapes]
        self.shapes.update(zip(outputs, map(tuple, shapes), strict=True))
        self._append_node(onnx.helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def add_reshape(self, tensor: str, shape: Sequence[int]) -> str:
        """Returns a tensor with the values of `tensor` and the `shape`. It adds no node that it can avoid."""
        source = self.get_unreshaped(tensor)
        for candidate in (source, tensor):
            if self.shapes[candidate] == tuple(shape):
                return candidate
        key = (source, tuple(shape))
        if key not in self._reshapes:
            (self._reshapes[key],) = self.add_node("Reshape", [source, self.add_constant(shape)], shape)
        return self._reshapes[key]

    def _append_node(self, node: Node) -> None:
        self._nodes.append(node)
        self._producers.update(dict.fromkeys(node.output, node))

    def rewrite_graph(self, rules: Mapping[str, Rule]) -> None:
        """Applies to each node whose shapes are known the rule of its op type."""
        self._nodes = []
        self._reshapes = {}
        self._producers = {}
        replacements: dict[str, str] = {}
        output_names = {output.name for output in self._graph.output}
        for node in self._graph.node:
            node.input[:] = [replacements.get(name, name) for name in node.input]
            if any(name and name not in self.shapes for name in (*node.input, *node.output)):
                self._nodes.append(node)  # No rule sees it, even as a producer.
                continue
            results = rules[node.op_type](self, node) if node.op_type in rules else None
            if results is None:
                self._append_node(node)
                continue
            for name, result in zip(node.output, results, strict=True):
                replacements[name] = self.add_reshape(result, self.shapes[name])
                if name in output_names:
                    self._append_node(onnx.helper.make_node("Identity", [replacements[name]], [name]))
        self._graph.ClearField("node")
        self._graph.node.extend(self._nodes)


def _remove_unused(graph: onnx.GraphProto) -> None:
    used_names = {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if used_names.isdisjoint(node.output):
            del graph.node[index]
        else:
            used_names.update(node.input)
    for index, constant in reversed(list(enumerate(graph.initializer))):
        if constant.name not in used_names:
            del graph.initializer[index]
    graph.ClearField("value_info")


def apply_rules(model: onnx.ModelProto, *passes: Mapping[str, Rule]) -> onnx.ModelProto:
    """Returns a copy of `model` after `passes`, each with a rule by op type. A rule's result may have any shape."""
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    editor = GraphEditor(model.graph)
    for rules in passes:
        editor.rewrite_graph(rules)
    _remove_unused(model.graph)
    return model


def shorten_names(graph: onnx.GraphProto, *, prefix: str) -> None:
    """Numbers the nodes and the internal tensors. TensorFlow's long names add a tenth to the loading time."""
    unused_names = (f"{prefix}{index}" for index in itertools.count())
    kept_names = ["", *(value.name for value in (*graph.input, *graph.output))]
    new_names = collections.defaultdict(lambda: next(unused_names), {name: name for name in kept_names})
    graph.ClearField("value_info")
    for constant in graph.initializer:
        constant.name = new_names[constant.name]
    for node in graph.node:
        node.name = next(unused_names)
        node.input[:] = [new_names[name] for name in node.input]
        node.output[:] = [new_names[name] for name in node.output]
