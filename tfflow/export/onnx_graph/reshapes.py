"""Rules that remove reshapes, because ONNX Runtime's loading time is proportional to the number of nodes.

Each stack, unstack and index of TensorFlow becomes several nodes that only change a shape. An op that gives the same
values without such a node skips it, so the reshape moves behind the op, where it often cancels against the next one.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tfflow.export.onnx_graph.editor import GraphEditor, Node, Rule, Shape, get_attributes

_ELEMENTWISE_OPS = (
    *("Abs", "Add", "And", "Cast", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("Log", "Max", "Min", "Mul", "Neg", "Not", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Sub", "Sum", "Tanh", "Where"),
)


def _forward_input(_: GraphEditor, node: Node) -> list[str]:
    return [node.input[0]]


def _remove_trivial_transpose(editor: GraphEditor, node: Node) -> list[str] | None:
    axes = [axis for axis in get_attributes(node)["perm"] if editor.shapes[node.input[0]][axis] > 1]
    return [node.input[0]] if axes == sorted(axes) else None


def _describe_broadcast(shapes: Sequence[Shape]) -> list[tuple[tuple[bool, ...], int]]:
    """Lists, for each run of axes along which the same operands repeat, which of them repeat and its element count."""
    output_shape = np.broadcast_shapes(*shapes)
    padded_shapes = [(1,) * (len(output_shape) - len(shape)) + shape for shape in shapes]
    axes = [sizes for sizes in zip(*padded_shapes, strict=True) if max(sizes) > 1]
    runs = itertools.groupby(axes, key=lambda sizes: tuple(size == 1 for size in sizes))
    return [(is_repeated, math.prod(map(max, run))) for is_repeated, run in runs]


def _bypass_in_elementwise_op(editor: GraphEditor, node: Node) -> list[str] | None:
    """Uses the operands from before their reshapes, all of them or else one, if they broadcast in the same way."""
    inputs = list(node.input)
    sources = [editor.get_unreshaped(tensor) for tensor in inputs]
    single_bypasses = ([*inputs[:index], source, *inputs[index + 1 :]] for index, source in enumerate(sources))
    expected_broadcast = _describe_broadcast([editor.shapes[tensor] for tensor in inputs])
    for operands in (sources, *single_bypasses):
        shapes = [editor.shapes[tensor] for tensor in operands]
        with contextlib.suppress(ValueError):  # The shapes do not broadcast.
            output_shape = np.broadcast_shapes(*shapes)
            is_slow = output_shape[-1:] == (1,)  # ONNX Runtime would loop over rows of one element.
            if operands != inputs and not is_slow and _describe_broadcast(shapes) == expected_broadcast:
                return editor.add_node(node.op_type, operands, output_shape, **get_attributes(node))
    return None


def _find_axis(source_shape: Shape, shape: Shape, axis: int) -> int | None:
    """Finds the axis of `source_shape` that a reshape to `shape` turns into `axis`."""
    for source_axis, size in enumerate(source_shape):
        if size == shape[axis] and math.prod(source_shape[:source_axis]) == math.prod(shape[:axis]):
            return source_axis
    return None


def _replace_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _bypass_in_slice(editor: GraphEditor, node: Node) -> list[str] | None:
    tensor, starts, ends, *optional_inputs = node.input
    source = editor.get_unreshaped(tensor)
    if source == tensor or len(optional_inputs) > 1:  # The last input would be the steps.
        return None
    shape = editor.shapes[tensor]
    output_shape = editor.shapes[node.output[0]]
    sliced_shape = editor.shapes[source]
    axes = editor.get_constant(optional_inputs[0]) if optional_inputs else itertools.count()
    ranges = []
    for axis, start, end in zip(axes, editor.get_constant(starts), editor.get_constant(ends), strict=False):
        if output_shape[axis] != shape[axis]:
            source_axis = _find_axis(editor.shapes[source], shape, axis)
            if source_axis is None:
                return None
            ranges.append((start, end, source_axis))
            sliced_shape = _replace_size(sliced_shape, source_axis, output_shape[axis])
    if not ranges:
        return [source]
    return editor.add_node("Slice", [source, *map(editor.add_constant, np.transpose(ranges))], sliced_shape)


def _bypass_in_split(editor: GraphEditor, node: Node) -> list[str] | None:
    source = editor.get_unreshaped(node.input[0])
    axis = get_attributes(node).get("axis", 0)
    source_axis = _find_axis(editor.shapes[source], editor.shapes[node.input[0]], axis)
    if source_axis is None:
        return None
    sizes = [editor.shapes[output][axis] for output in node.output]
    shapes = [_replace_size(editor.shapes[source], source_axis, size) for size in sizes]
    return editor.add_node("Split", [source, editor.add_constant(sizes)], *shapes, axis=source_axis)


def _bypass_in_reduction(editor: GraphEditor, node: Node) -> list[str] | None:
    tensor = node.input[0]
    source = editor.get_unreshaped(tensor)
    if source == tensor:
        return None
    source_shape = editor.shapes[source]
    axes = editor.get_constant(node.input[1])
    found_axes = [_find_axis(source_shape, editor.shapes[tensor], axis) for axis in axes]
    source_axes = [axis for axis in dict.fromkeys(found_axes) if axis is not None]
    if len(source_axes) < len(axes):
        return None
    shape = [size for axis, size in enumerate(source_shape) if axis not in source_axes]
    return editor.add_node(node.op_type, [source, editor.add_constant(source_axes)], shape, keepdims=0)


def _bypass_in_concat(editor: GraphEditor, node: Node) -> list[str] | None:
    """Concatenates in the layout of the unreshaped input that the most other inputs share."""
    output_shape = editor.shapes[node.output[0]]
    outer_size = math.prod(output_shape[: get_attributes(node)["axis"]])
    source_shapes = [editor.shapes[editor.get_unreshaped(tensor)] for tensor in node.input]
    element_counts = [math.prod(shape) for shape in source_shapes]
    candidates = []
    for layout in dict.fromkeys([output_shape, *source_shapes]):
        for axis in range(len(layout)):
            slice_size = math.prod(_replace_size(layout, axis, 1))
            if math.prod(layout[:axis]) == outer_size and not any(count % slice_size for count in element_counts):
                shapes = [_replace_size(layout, axis, count // slice_size) for count in element_counts]
                reshape_count = sum(shape != source for shape, source in zip(shapes, source_shapes, strict=True))
                candidates.append((reshape_count, axis, shapes))
    _, axis, shapes = min(candidates, key=lambda candidate: candidate[0])
    inputs = list(map(editor.add_reshape, node.input, shapes, strict=True))
    return editor.add_node(
        "Concat", inputs, _replace_size(shapes[0], axis, sum(shape[axis] for shape in shapes)), axis=axis
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Squeeze", "Unsqueeze"), _forward_input),
    **dict.fromkeys(_ELEMENTWISE_OPS, _bypass_in_elementwise_op),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceSum"), _bypass_in_reduction),
    "Concat": _bypass_in_concat,
    "Slice": _bypass_in_slice,
    "Split": _bypass_in_split,
    "Transpose": _remove_trivial_transpose,
}
