"""Graphs that are recorded from one eager call, for the shapes of that call and with constant weights.

Tracing builds Python objects for each op and each constant, which takes seconds for a flow model. Recording adds little
to an eager call that computes a result anyway. It also evaluates everything that does not depend on the arguments, such
as shape arithmetic and coordinate grids, and merges identical ops.
"""

import contextvars
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from tfflow.runtime import private_api
from tfflow.runtime.threads import INTRA_OP_THREADS_VARIABLE

_MAX_PIXEL_COUNT = 2_200_000  # Beyond it a recording starts no sooner than a trace, and takes more memory.
_COPYING_OPS = frozenset(("Identity", "StopGradient", "EnsureShape"))
_SHAPE_PRESERVING_COPY_OPS = frozenset(("Reshape", "Slice", "Pad", "Tile"))  # Copies, if the shape is unchanged.

_is_recording = contextvars.ContextVar("is_recording", default=False)
_function_indices = itertools.count()


class _FunctionBuilder:
    """Builds a `FunctionDef` from the eager ops that depend on `arguments`. Any other tensor becomes a constant."""

    def __init__(self, arguments: Sequence[tf.Tensor]) -> None:
        self.definition = private_api.make_function_definition(f"tfflow_recording_{next(_function_indices)}")
        self._names_by_tensor_id: dict[int, str] = {}
        self._names_by_constant: dict[tuple[object, ...], str] = {}
        self._output_names_by_op: dict[tuple[object, ...], list[str]] = {}
        for index, argument in enumerate(arguments):
            self.definition.signature.input_arg.add(name=f"input{index}", type=argument.dtype.as_datatype_enum)
            self._names_by_tensor_id[private_api.get_tensor_id(argument)] = f"input{index}"

    def _add_node(self) -> Any:
        return self.definition.node_def.add(name=f"node{len(self.definition.node_def)}")

    def _add_constant(self, tensor: tf.Tensor) -> str:
        value = tensor.numpy()
        key = (tensor.dtype, value.shape, value.tobytes())
        if key not in self._names_by_constant:
            node = self._add_node()
            node.op = "Const"
            node.attr["dtype"].type = tensor.dtype.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
            self._names_by_constant[key] = f"{node.name}:output:0"
        return self._names_by_constant[key]

    def _get_name(self, tensor: tf.Tensor) -> str:
        return self._names_by_tensor_id.get(private_api.get_tensor_id(tensor)) or self._add_constant(tensor)

    def _add_op(
        self, op_type: str, input_names: list[str], attributes: tuple[Any, ...], output_count: int
    ) -> list[str]:
        """Adds a node unless an identical one exists, and returns the names of its outputs."""
        key = (op_type, repr(attributes), *input_names)
        if key not in self._output_names_by_op:
            template, output_suffixes = private_api.make_node_template(op_type, attributes, output_count=output_count)
            node = self._add_node()
            node.MergeFrom(template)
            node.input.extend(input_names)
            self._output_names_by_op[key] = [node.name + suffix for suffix in output_suffixes]
        return self._output_names_by_op[key]

    def record_op(
        self, op_type: str, inputs: Sequence[tf.Tensor], attributes: tuple[Any, ...], outputs: Sequence[tf.Tensor]
    ) -> None:
        """Adds an op that has just run, if one of its `inputs` depends on the arguments."""
        if not any(private_api.get_tensor_id(tensor) in self._names_by_tensor_id for tensor in inputs):
            return
        if op_type in _COPYING_OPS or (op_type in _SHAPE_PRESERVING_COPY_OPS and inputs[0].shape == outputs[0].shape):
            output_names = [self._get_name(inputs[0])]
        else:
            output_names = self._add_op(op_type, list(map(self._get_name, inputs)), attributes, len(outputs))
        self._names_by_tensor_id.update(zip(map(private_api.get_tensor_id, outputs), output_names, strict=True))

    def add_outputs(self, outputs: Sequence[tf.Tensor]) -> None:
        for index, output in enumerate(outputs):
            self.definition.signature.output_arg.add(name=f"output{index}", type=output.dtype.as_datatype_enum)
            self.definition.ret[f"output{index}"] = self._get_name(output)


def _is_thread_count_default() -> bool:
    return INTRA_OP_THREADS_VARIABLE not in os.environ and not tf.config.threading.get_intra_op_parallelism_threads()


class _Recording:
    """A registered function, which TensorFlow forgets when this object is freed."""

    def __init__(self, definition: Any, result: Any, *, use_serial_ops: bool) -> None:
        self._name = definition.signature.name
        self._result_specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, result)
        self._output_specs = tf.nest.flatten(self._result_specs)
        self._use_serial_ops = use_serial_ops
        unregister = private_api.register_function(definition)
        weakref.finalize(self, unregister).atexit = False

    def _call_with_serial_ops(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Maps the function over a batch of one, because only this op limits the threads of a single call."""
        outputs = tf.raw_ops.MapDefun(
            arguments=[tf.expand_dims(tensors[0], axis=0)],
            captured_inputs=tensors[1:],
            output_types=[spec.dtype for spec in self._output_specs],
            output_shapes=[spec.shape for spec in self._output_specs],
            f=self._name,
            max_intra_op_parallelism=1,
        )
        return [tf.squeeze(output, axis=0) for output in outputs]

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Any:
        if self._use_serial_ops:
            outputs = self._call_with_serial_ops(tensors)
        else:
            outputs = private_api.call_registered_function(self._name, tensors, output_count=len(self._output_specs))
        return tf.nest.pack_sequence_as(self._result_specs, outputs)


def _record_call(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Any]:
    """Calls `function` eagerly, and returns its `FunctionDef` and its result."""
    # The copies are distinct even if the caller passes one tensor twice.
    args = tf.nest.map_structure(lambda leaf: tf.identity(leaf) if tf.is_tensor(leaf) else leaf, args)
    builder = _FunctionBuilder(list(filter(tf.is_tensor, tf.nest.flatten(args))))
    with _is_recording.set(True), private_api.observe_eager_ops(builder.record_op):
        result = function(*args)
    builder.add_outputs(tf.nest.flatten(result))
    return builder.definition, result


def record_function[Function: Callable[..., Any]](
    function: Function, *, traced_function: Function, max_size_count: int, use_serial_ops: bool = False
) -> Function:
    """Wraps `function` so that its first call runs eagerly, and later calls with the same shapes replay its ops.

    Args:
        function: A function of nests of tensors and hashable values that returns a nest of tensors. The value of an
            argument must reach the result only through TensorFlow ops, and not through `tf.identity`, which is no op
            in an eager call. The weights that it reads must not change.
        traced_function: The same function as a graph for all shapes. It runs the calls that are not recorded.
        max_size_count: For how many distinct sizes of the first tensor [B, H, W, ...] calls are recorded.
        use_serial_ops: Whether each op runs on one thread, unless the process has set a thread count. Splitting a small
            op among threads takes a third more CPU time. The result differs from an eager call's in rounding.

    Returns:
        A function with the same signature.
    """
    recordings: dict[tuple[object, ...], _Recording] = {}
    recorded_sizes: set[tf.TensorShape] = set()
    recording_lock = threading.Lock()

    def is_recordable(size: tf.TensorShape) -> bool:
        return size.num_elements() <= _MAX_PIXEL_COUNT and len(recorded_sizes | {size}) <= max_size_count

    @functools.wraps(function)
    def call_recording(*args: Any) -> Any:
        if _is_recording.get():
            return function(*args)
        if not tf.executing_eagerly():
            return traced_function(*args)
        leaves = tf.nest.flatten(args)
        key = tuple((*leaf.shape.as_list(), leaf.dtype) if tf.is_tensor(leaf) else leaf for leaf in leaves)
        tensors = list(filter(tf.is_tensor, leaves))
        with recording_lock:
            if key not in recordings and is_recordable(tensors[0].shape[:3]):
                recorded_sizes.add(tensors[0].shape[:3])
                definition, result = _record_call(function, args)
                is_serial = use_serial_ops and _is_thread_count_default()
                recordings[key] = _Recording(definition, result, use_serial_ops=is_serial)
                if not is_serial:  # Otherwise it is replayed, so that the first result equals later ones.
                    return result
        return recordings[key](tensors) if key in recordings else traced_function(*args)

    return cast(Function, call_recording)
