"""Wrappers for all private TensorFlow and Keras APIs that tfflow uses. Check them on each upgrade of either library."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_callbacks, op_def_library, op_def_registry
from tensorflow.python.util import _pywrap_util_port


def is_onednn_enabled() -> bool:
    """Returns whether TensorFlow runs its CPU kernels with oneDNN."""
    return bool(_pywrap_util_port.IsMklEnabled())


def make_noinline_attributes() -> dict[str, bool]:
    """Returns the `experimental_attributes` that keep a `tf.function` from being inlined into a calling graph."""
    return {"_noinline": True}


@contextlib.contextmanager
def configure_grappler(*, enabled: bool) -> Iterator[None]:
    """Enables or disables Grappler for the function calls of the current thread.

    Grappler stays disabled if it is disabled for the process. A call inside a graph stores the option, so an export
    keeps it.
    """
    eager_context = context.context()
    previous_options = eager_context.function_call_options
    config = tf.compat.v1.ConfigProto.FromString(previous_options.config_proto_serialized)
    is_disabled = not enabled or tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]
    config.graph_options.rewrite_options.disable_meta_optimizer = is_disabled
    eager_context.function_call_options = context.FunctionCallOptions(previous_options.executor_type, config)
    try:
        yield
    finally:
        eager_context.function_call_options = previous_options


def get_tensor_id(tensor: tf.Tensor) -> int:
    """Returns the identifier of an eager `tensor`. Unlike `id`, it is never reused."""
    tensor_id: int = tensor._id
    return tensor_id


@contextlib.contextmanager
def observe_eager_ops(observer: Callable[..., None]) -> Iterator[None]:
    """Calls `observer(op_type, inputs, attributes, outputs)` after each eager op of the current thread."""

    def notify_observer(op_type: str, inputs: Any, attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        observer(op_type, inputs, attributes or (), outputs)

    op_callbacks.add_op_callback(notify_observer)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(notify_observer)


_node_templates: dict[tuple[str, str], tuple[Any, list[str]]] = {}


def make_node_template(op_type: str, attributes: tuple[Any, ...], *, output_count: int) -> tuple[Any, list[str]]:
    """Converts an eager op to a `NodeDef` without a name and inputs.

    Args:
        op_type: The name of the op.
        attributes: The names and the values of its attributes, alternating. A value of None is the default.
        output_count: The number of its output tensors.

    Returns:
        The shared `NodeDef`, and for each output what follows the node's name in a `FunctionDef`.
    """
    key = (op_type, repr(attributes))
    if key not in _node_templates:
        op_def = op_def_registry.get(op_type)
        node = tf.compat.v1.NodeDef(op=op_type)
        values = dict(zip(attributes[::2], attributes[1::2], strict=True))
        for attribute in op_def.attr:
            value = values.get(attribute.name)
            if value is None:
                node.attr[attribute.name].CopyFrom(attribute.default_value)
            else:
                node.attr[attribute.name].CopyFrom(op_def_library.value_to_attr_value(value, attribute.type, op_type))
        list_length = output_count // len(op_def.output_arg)  # An op has one list of outputs or only single outputs.
        suffixes = [f":{output.name}:{index}" for output in op_def.output_arg for index in range(list_length)]
        _node_templates[key] = node, suffixes
    return _node_templates[key]


def make_function_definition(name: str) -> Any:
    """Makes an empty `FunctionDef`."""
    return function_pb2.FunctionDef(signature={"name": name})


def register_function(definition: Any) -> Callable[[], None]:
    """Adds a `FunctionDef` to the eager context, and returns the function that removes it."""
    context.context().add_function_def(definition)
    return functools.partial(context.context().remove_function, definition.signature.name)


def call_registered_function(name: str, inputs: Sequence[tf.Tensor], *, output_count: int) -> list[tf.Tensor]:
    """Runs a function of `register_function`, without Grappler."""
    outputs: list[tf.Tensor] = execute.execute(name, output_count, inputs, None, context.context())
    return outputs


def get_adam_momentum(optimizer: keras.optimizers.Adam, variable: keras.Variable) -> keras.Variable:
    """Returns the first-moment slot that a built `optimizer` holds for `variable`. It has the shape of `variable`."""
    return optimizer._momentums[optimizer._get_variable_index(variable)]


def get_h5_group(store: Any) -> Any:
    """Returns the h5py "vars" group behind the `store` of `load_own_variables`, or `{}` if the file lacks it."""
    return store._h5_entry_group
