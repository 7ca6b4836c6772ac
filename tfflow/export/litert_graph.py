"""Rewrites of a LiteRT file into equivalent built-in ops that run faster on a CPU. It needs the extra `litert`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

_Op = schema.BuiltinOperator
_BUFFER_ALIGNMENT = 16  # in bytes


class _AlignedBuffer(schema.BufferT):
    """A constant that LiteRT can map from the file. For an unaligned one it prints a warning at each load."""

    def Pack(self, builder: Any) -> Any:
        if self.data is not None:
            builder.Prep(_BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class _SubgraphEditor:
    """Collects the operators of a rewritten subgraph. A tensor is its index, and new ones are float32."""

    def __init__(self, model: Any, subgraph: Any) -> None:
        self._model = model
        self._tensors = subgraph.tensors
        self.operators: list[Any] = []

    def get_shape(self, tensor: int) -> list[int]:
        return [int(size) for size in self._tensors[tensor].shape]

    def get_op(self, operator: Any) -> int:
        return int(
            flatbuffer_utils.get_builtin_code_from_operator_code(self._model.operatorCodes[operator.opcodeIndex])
        )

    def add_constant(self, values: Sequence[int]) -> int:
        self._model.buffers.append(schema.BufferT(data=np.array(values, "<i4").view(np.uint8)))
        buffer_index = len(self._model.buffers) - 1
        self._tensors.append(schema.TensorT(shape=[len(values)], type=schema.TensorType.INT32, buffer=buffer_index))
        return len(self._tensors) - 1

    def add_operator(self, op: int, inputs: Sequence[int], shape: Sequence[int], *, options: Any = None) -> int:
        """Adds an operator with one output of `shape`, and returns that tensor."""
        ops = [flatbuffer_utils.get_builtin_code_from_operator_code(code) for code in self._model.operatorCodes]
        if op not in ops:
            ops.append(op)
            self._model.operatorCodes.append(schema.OperatorCodeT(builtinCode=op, deprecatedBuiltinCode=op))
        self._tensors.append(schema.TensorT(shape=list(shape)))
        operator = schema.OperatorT(opcodeIndex=ops.index(op), inputs=list(inputs), outputs=[len(self._tensors) - 1])
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
            operator.builtinOptions = options
        self.operators.append(operator)
        return len(self._tensors) - 1

    def add_reshape(self, tensor: int, shape: Sequence[int]) -> int:
        return self.add_operator(_Op.RESHAPE, [tensor, self.add_constant(shape)], shape)


def _rewrite_sum(editor: _SubgraphEditor, operator: Any) -> bool:
    """Adds in pairs. ADD_N starts a second thread pool, whose idle threads spin on the cores that XNNPACK needs."""
    total, *summands = operator.inputs
    for summand in summands:
        total = editor.add_operator(_Op.ADD, [total, summand], editor.get_shape(total), options=schema.AddOptionsT())
    return bool(summands)


def _rewrite_single_channel_resize(editor: _SubgraphEditor, operator: Any) -> bool:
    """Resizes one axis at a time, with the other one as the channels. XNNPACK vectorizes only over channels."""
    image_count, height, width, channel_count = editor.get_shape(operator.inputs[0])
    output_shape = editor.get_shape(operator.outputs[0])
    _, output_height, output_width, _ = output_shape
    if channel_count > 1:
        return False

    def resize_rows(tensor: int, shape: Sequence[int], row_count: int) -> int:
        inputs = [editor.add_reshape(tensor, shape), editor.add_constant([row_count, 1])]
        resized_shape = [shape[0], row_count, *shape[2:]]
        return editor.add_operator(_Op.RESIZE_BILINEAR, inputs, resized_shape, options=operator.builtinOptions)

    def transpose_matrix(tensor: int, shape: Sequence[int]) -> int:
        inputs = [editor.add_reshape(tensor, shape), editor.add_constant([1, 0])]
        return editor.add_operator(_Op.TRANSPOSE, inputs, shape[::-1])

    row_count = image_count * height
    columns = transpose_matrix(operator.inputs[0], [row_count, width])
    columns = resize_rows(columns, [1, width, 1, row_count], output_width)
    rows = transpose_matrix(columns, [output_width, row_count])
    rows = resize_rows(rows, [image_count, height, 1, output_width], output_height)
    editor.add_reshape(rows, output_shape)
    return True


# Each rule returns whether it has added operators, the last of which computes the operator's output.
_RULES = {_Op.ADD_N: _rewrite_sum, _Op.RESIZE_BILINEAR: _rewrite_single_channel_resize}


def rewrite_model(content: bytes) -> bytes:
    """Returns an equivalent of the LiteRT file `content`, whose shapes must be static."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    for subgraph in model.subgraphs:
        editor = _SubgraphEditor(model, subgraph)
        for operator in subgraph.operators:
            rule = _RULES.get(editor.get_op(operator))
            if (
                rule
                and subgraph.tensors[operator.outputs[0]].type == schema.TensorType.FLOAT32
                and rule(editor, operator)
            ):
                editor.operators[-1].outputs = operator.outputs
                subgraph.tensors.pop()
            else:
                editor.operators.append(operator)
        subgraph.operators = editor.operators
    model.buffers = [_AlignedBuffer(data=buffer.data) for buffer in model.buffers]
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))
