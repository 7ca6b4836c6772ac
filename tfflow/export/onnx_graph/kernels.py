"""Rules that replace ops by equivalent standard ops for which ONNX Runtime has better CPU kernels.

A flow model samples, transposes and resizes far more than the networks that those kernels are tuned for.
"""

import math

import numpy as np

from tfflow.export.onnx_graph.editor import GraphEditor, Node, Rule, get_attributes


def _rewrite_scalar_gather(editor: GraphEditor, node: Node) -> list[str] | None:
    """Gathers from a vector with GatherElements. Gather copies each element as a block, which is 13 times slower."""
    values, indices = node.input
    if len(editor.shapes[values]) != 1:
        return None
    flat_shape = [math.prod(editor.shapes[indices])]
    return editor.add_node("GatherElements", [values, editor.add_reshape(indices, flat_shape)], flat_shape)


def _rewrite_scatter(editor: GraphEditor, node: Node) -> list[str] | None:
    """Accumulates with ScatterElements. ScatterND's threads race on repeated indices, and so lose updates."""
    if get_attributes(node).get("reduction") != b"add":
        return None
    values, indices, updates = node.input
    if editor.shapes[indices][-1] != 1:
        raise ValueError(f"expected indices [..., 1] into the first axis, got shape {editor.shapes[indices]}")
    row_count, *row_shape = editor.shapes[values]
    table_shape = [row_count, math.prod(row_shape)]
    update_shape = [math.prod(editor.shapes[indices]), table_shape[1]]
    row_indices = editor.add_reshape(indices, [update_shape[0], 1])
    if table_shape[1] > 1:
        (row_indices,) = editor.add_node("Expand", [row_indices, editor.add_constant(update_shape)], update_shape)
    inputs = [editor.add_reshape(values, table_shape), row_indices, editor.add_reshape(updates, update_shape)]
    return editor.add_node("ScatterElements", inputs, table_shape, reduction="add")


def _rewrite_transpose(editor: GraphEditor, node: Node) -> list[str] | None:
    """Splits a transpose of the last axis into moves of single axes. The general kernel is 5 times slower."""
    permutation = get_attributes(node)["perm"]
    axes = sorted(permutation)
    other_axes = ([axis for axis in permutation if axis != moved_axis] for moved_axis in axes)
    if permutation[-1] == axes[-1] or any(others == sorted(others) for others in other_axes):
        return None
    (tensor,) = node.input
    shape = editor.shapes[tensor]
    outer_size = 1
    for axis in permutation:
        axes.remove(axis)
        skipped_size = math.prod(shape[other_axis] for other_axis in axes if other_axis < axis)
        inner_size = math.prod(shape[other_axis] for other_axis in axes if other_axis > axis)
        if skipped_size > 1 and shape[axis] > 1:
            blocks = editor.add_reshape(tensor, [outer_size, skipped_size, shape[axis], inner_size])
            moved_shape = [outer_size, shape[axis], skipped_size, inner_size]
            (tensor,) = editor.add_node("Transpose", [blocks], moved_shape, perm=[0, 2, 1, 3])
        outer_size *= shape[axis]
    return [tensor]


def _rewrite_single_channel_resize(editor: GraphEditor, node: Node) -> list[str] | None:
    """Resizes [N, H, W, 1] or [N, 1, H, W] as [1, N, H, W]. The channels-last kernel is 10 times slower."""
    image_count, *input_shape = editor.shapes[node.input[0]]
    _, *output_shape = editor.shapes[node.output[0]]
    for channel_axis in (0, 2):
        if input_shape[channel_axis] == output_shape[channel_axis] == 1:
            del input_shape[channel_axis], output_shape[channel_axis]
            images = editor.add_reshape(node.input[0], [1, image_count, *input_shape])
            sizes = [1, image_count, *output_shape]
            return editor.add_node(
                "Resize", [images, "", "", editor.add_constant(sizes)], sizes, **get_attributes(node)
            )
    return None


def _is_border_slice(editor: GraphEditor, tensor: str, source: str, *, axis: int, index: int) -> bool:
    """Tests whether `tensor` is `source` at `index` of `axis`, given that their other axes have equal sizes."""
    node = editor.get_producer(tensor, "Slice")
    if not node or node.input[0] != source or len(node.input) != 4 or editor.shapes[tensor][axis] != 1:
        return False
    shape = editor.shapes[source]
    starts = editor.get_constant(node.input[1])[editor.get_constant(node.input[3]) % len(shape) == axis]
    return bool(starts.size and starts[0] in (index, index - shape[axis]))


def _rewrite_edge_padding(editor: GraphEditor, node: Node) -> list[str] | None:
    """Replaces the concatenation of a tensor and its borders by Pad, and merges that with a preceding one."""
    output_shape = editor.shapes[node.output[0]]
    rank = len(output_shape)
    axis = get_attributes(node)["axis"] % rank
    source = max(node.input, key=lambda tensor: editor.shapes[tensor][axis])
    position = list(node.input).index(source)
    border_indices = [0] * position + [editor.shapes[source][axis] - 1] * (len(node.input) - position - 1)
    borders = [*node.input[:position], *node.input[position + 1 :]]
    for border, index in zip(borders, border_indices, strict=True):
        if not _is_border_slice(editor, border, source, axis=axis, index=index):
            return None
    pads = np.zeros(2 * rank, np.int64)
    pads[[axis, rank + axis]] = position, len(borders) - position
    if (padding := editor.get_producer(source, "Pad")) and get_attributes(padding).get("mode") == b"edge":
        source = padding.input[0]
        pads += editor.get_constant(padding.input[1])
    return editor.add_node("Pad", [source, editor.add_constant(pads)], output_shape, mode="edge")


RULES: dict[str, Rule] = {
    "Concat": _rewrite_edge_padding,
    "Gather": _rewrite_scalar_gather,
    "Resize": _rewrite_single_channel_resize,
    "ScatterND": _rewrite_scatter,
    "Transpose": _rewrite_transpose,
}
