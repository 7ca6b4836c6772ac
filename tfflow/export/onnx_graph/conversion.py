"""Conversion of a TensorFlow function with static shapes to an ONNX file.

Each branch of a `tf.cond` is converted as a model of its own. tf2onnx's conversion of large branches exhausts memory.
"""

import graphlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from tfflow.export.onnx_graph import editor, kernels, reshapes

_OPSET = 18

type _Tensors = dict[str, tf.Tensor]  # by their name in the ONNX file


def _translate_segment_sum(graph: Any, node: Any, *_: object) -> None:
    """Turns the inputs of UnsortedSegmentSum into those of ScatterND."""
    values, segment_ids, _segment_count = node.input
    zeros = graph.make_const(f"{node.name}/zeros", np.zeros(graph.get_shape(node.output[0]), np.float32))
    last_axis = graph.make_const(f"{node.name}/axis", np.array([-1], np.int64))
    indices = graph.make_node("Unsqueeze", [segment_ids, last_axis.output[0]])
    graph.replace_inputs(node, [zeros.output[0], indices.output[0], values])
    node.set_attr("reduction", "add")


# By TensorFlow op: a function that edits the node, and its ONNX op. tf2onnx's own SelectV2 is six nodes that propagate
# NaN from the unselected operand, and its segment sum sorts, has dynamic shapes and takes only vectors of IDs.
_OP_HANDLERS = {
    "SelectV2": (lambda *_: None, ["Where"]),
    "UnsortedSegmentSum": (_translate_segment_sum, ["ScatterND"]),
}


def _extract_subgraph(graph: tf.Graph, inputs: _Tensors, outputs: _Tensors) -> Any:
    """Returns the GraphDef from `inputs` to `outputs`, with calls inlined. Their nodes are named "ports/NAME"."""
    with tf.Graph().as_default() as subgraph:
        input_map = {
            tensor.name: tf.compat.v1.placeholder(tensor.dtype, tensor.shape, f"ports/{name}")
            for name, tensor in inputs.items()
        }
        output_names = [tensor.name for tensor in outputs.values()]
        results = tf.import_graph_def(graph.as_graph_def(), input_map, output_names)
        for name, result in zip(outputs, results, strict=True):
            tf.identity(result, f"ports/{name}")
        ports = [f"ports/{name}" for name in (*inputs, *outputs)]
        graph_def = tf.compat.v1.graph_util.extract_sub_graph(subgraph.as_graph_def(), ports)
        return tf_loader.tf_optimize(ports[: len(inputs)], ports[len(inputs) :], graph_def)


def _translate_subgraph(graph: tf.Graph, inputs: _Tensors, outputs: _Tensors) -> onnx.ModelProto:
    graph_def = _extract_subgraph(graph, inputs, outputs)
    input_names = {f"ports/{name}:0": name for name in inputs}
    output_names = {f"ports/{name}:0": name for name in outputs}
    with tf.Graph().as_default() as subgraph:
        tf.import_graph_def(graph_def, name="")
        onnx_graph = tfonnx.process_tf_graph(
            subgraph,
            opset=_OPSET,
            custom_op_handlers=_OP_HANDLERS,
            input_names=list(input_names),
            output_names=list(output_names),
            tensors_to_rename=input_names | output_names,
        )
        passes = {"deduplicate_weights": optimizer.MergeDuplicatedNodesOptimizer}
        return optimizer.optimize_graph(onnx_graph, catch_errors=False, optimizers=passes).make_model("tfflow")


def _round_resize_scales_up(graph: onnx.GraphProto) -> None:
    """Raises inexact resize scales by one ulp: they are float32 and ONNX floors sizes, so 640 * 0.7 would give 447."""
    scale_names = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for initializer in graph.initializer:
        if initializer.name in scale_names:
            scales = onnx.numpy_helper.to_array(initializer)
            is_power_of_two = np.frexp(scales)[0] == 0.5
            rounded_scales = np.where(is_power_of_two, scales, np.nextafter(scales, np.float32("inf")))
            initializer.CopyFrom(onnx.numpy_helper.from_array(rounded_scales, initializer.name))


def _optimize_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """Runs ONNX Runtime's basic passes, which emit standard ops only. tf2onnx's own are slow and misplace slices."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return onnx.load(path)


def _convert_cond(cond: tf.Operation, operands: _Tensors, results: _Tensors, *, scope: str) -> onnx.NodeProto:
    """Converts a `tf.cond` to an If node. The first of the `operands` is the predicate, and branches read the rest."""
    predicate, *argument_names = operands
    definitions = {definition.signature.name: definition for definition in cond.graph.as_graph_def().library.function}
    branches = {}
    for attribute in ("then_branch", "else_branch"):
        definition = definitions[cond.get_attr(attribute).name]
        with cond.graph.as_default():
            graph = tf_loader.function_def_to_graph(definition, include_library_functions=True)
        branch_scope = scope + attribute[0]
        inputs = dict(zip(argument_names, graph.inputs, strict=True))
        outputs = {f"{branch_scope}_output{index}": tensor for index, tensor in enumerate(graph.outputs)}
        branches[attribute] = _convert_graph(graph, inputs, outputs, scope=branch_scope).graph
        branches[attribute].ClearField("input")
    return onnx.helper.make_node("If", [predicate], list(results), **branches)


def _iterate_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Yields `node`, and recursively the nodes of its branches."""
    yield node
    for attribute in node.attribute:
        for branch_node in attribute.g.node:
            yield from _iterate_nodes(branch_node)


def _insert_if_nodes(graph: onnx.GraphProto, if_nodes: list[onnx.NodeProto], operand_names: set[str]) -> None:
    """Adds `if_nodes` in topological order. They read past Identity nodes, on which ONNX Runtime could warn."""
    identities = (node for node in graph.node if node.op_type == "Identity" and node.output[0] in operand_names)
    source_names = {node.output[0]: node.input[0] for node in identities}
    for node in itertools.chain.from_iterable(map(_iterate_nodes, if_nodes)):
        node.input[:] = [source_names.get(name, name) for name in node.input]
    nodes = [node for node in (*graph.node, *if_nodes) if node.output[0] not in source_names]
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for index, node in enumerate(nodes):
        input_names = (name for reader in _iterate_nodes(node) for name in reader.input)
        sorter.add(index, *(producers[name] for name in input_names if name in producers))
    graph.ClearField("node")
    graph.node.extend(nodes[index] for index in sorter.static_order())


def _convert_graph(graph: tf.Graph, inputs: _Tensors, outputs: _Tensors, *, scope: str) -> onnx.ModelProto:
    """Converts the part of `graph` from `inputs` to `outputs`. The names of internal tensors start with `scope`."""
    if_nodes: list[onnx.NodeProto] = []
    all_inputs = dict(inputs)
    all_outputs = dict(outputs)
    for cond in (operation for operation in graph.get_operations() if operation.type in ("If", "StatelessIf")):
        cond_scope = f"{scope}_if{len(if_nodes)}"
        operands = {f"{cond_scope}_operand{index}": tensor for index, tensor in enumerate(cond.inputs)}
        results = {f"{cond_scope}_result{index}": tensor for index, tensor in enumerate(cond.outputs)}
        if_nodes.append(_convert_cond(cond, operands, results, scope=cond_scope))
        all_inputs |= results
        all_outputs |= operands

    model = _translate_subgraph(graph, all_inputs, all_outputs)
    _round_resize_scales_up(model.graph)
    model = editor.apply_rules(_optimize_model(model), kernels.RULES, reshapes.RULES)
    model = _optimize_model(model)  # Whatever the passes still change would be changed again at each load.
    editor.shorten_names(model.graph, prefix=scope)
    if if_nodes:
        del model.graph.input[len(inputs) :]
        del model.graph.output[len(outputs) :]
        _insert_if_nodes(model.graph, if_nodes, all_outputs.keys() - outputs.keys())
    return model


def convert_function(function: Any, output_names: Sequence[str]) -> bytes:
    """Converts a concrete `function` from named tensors to a dict, without variables. `output_names` sets the order."""
    input_names = [spec.name for spec in function.structured_input_signature[0]]
    inputs = dict(zip(input_names, function.inputs, strict=True))
    outputs = {name: function.structured_outputs[name] for name in output_names}
    return bytes(_convert_graph(function.graph, inputs, outputs, scope="t").SerializeToString())
