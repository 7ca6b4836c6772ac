"""Tracing of a model's stages to graphs that are shared among batch and image sizes."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf

from tfflow.runtime import private_api


def disable_autograph[Function: Callable[..., Any]](function: Function) -> Function:
    """Excludes `function` from AutoGraph, which would take seconds, convert nothing and warn about newer syntax."""
    return cast(Function, tf.autograph.experimental.do_not_convert(function))


def trace_function[Function: Callable[..., Any]](
    function: Function, *, use_xla: bool = False, use_grappler: bool = False
) -> Function:
    """Wraps `function` so that it runs as a graph.

    Eager calls share one trace for all batch and image sizes. A call inside a graph keeps the static shapes that it has
    there. A module-level function holds no weights, so all models share its traces.

    Args:
        function: A function of nests of tensors [B, H, W, ...], vectors and frozen configs. Each distinct value of a
            non-tensor argument gets its own trace.
        use_xla: Whether XLA compiles the graph.
        use_grappler: Whether Grappler optimizes the graph. In a network it fuses each convolution with its bias and
            activation. Elsewhere it would add seconds to the first call and gain nothing.

    Returns:
        A function with the same signature.
    """
    is_stateless = inspect.isfunction(function) and not function.__closure__
    wrap_function = _get_shared_traced_function if is_stateless else _make_traced_function
    return cast(Function, wrap_function(function, use_xla=use_xla, use_grappler=use_grappler))


@functools.cache
def _make_dynamic_spec(rank: int, channel_shape: tuple[int, ...], dtype: tf.DType) -> tf.TensorSpec:
    dynamic_dims = [None] * (rank - len(channel_shape))
    return tf.TensorSpec([*dynamic_dims, *channel_shape], dtype)


def _to_signature_leaf(argument: Any) -> Any:
    """Converts a tensor to its spec, in which B, H and W are dynamic for an eager call. Other values are unchanged."""
    if not tf.is_tensor(argument):
        return argument
    if tf.executing_eagerly():
        return _make_dynamic_spec(argument.shape.rank, tuple(argument.shape)[3:], argument.dtype)
    return tf.TensorSpec(argument.shape, argument.dtype)


def _trace_signature(function: Callable[..., Any], signature: tuple[Any, ...], *, use_xla: bool) -> Any:
    """Traces `function` to a concrete function that takes only the tensors of `signature`, flattened."""
    leaves = tf.nest.flatten(signature)

    def call_with_tensors(*tensors: tf.Tensor) -> Any:
        remaining_tensors = iter(tensors)
        values = [next(remaining_tensors) if isinstance(leaf, tf.TensorSpec) else leaf for leaf in leaves]
        return function(*tf.nest.pack_sequence_as(signature, values))

    specs = [leaf for leaf in leaves if isinstance(leaf, tf.TensorSpec)]
    # A function that is not inlined is optimized once, however often a graph calls it. The LiteRT and ONNX converters,
    # which trace with a static image size, need it inlined.
    has_static_size = specs[0].shape[1:].is_fully_defined()
    attributes = None if has_static_size else private_api.make_noinline_attributes()
    graph_function = tf.function(
        call_with_tensors, autograph=False, jit_compile=use_xla or None, experimental_attributes=attributes
    )
    return graph_function.get_concrete_function(*specs)


def _make_traced_function(function: Callable[..., Any], *, use_xla: bool, use_grappler: bool) -> Callable[..., Any]:
    concrete_functions: dict[str, Any] = {}
    tracing_lock = threading.Lock()

    def call_graph(*args: Any) -> Any:
        if tf.distribute.has_strategy():  # A trace would bind every replica to the variables of the first one.
            return function(*args)
        signature = tf.nest.map_structure(_to_signature_leaf, args)
        cache_key = repr(signature)
        tensors = filter(tf.is_tensor, tf.nest.flatten(args))
        with private_api.configure_grappler(enabled=use_grappler):
            with tracing_lock:
                if cache_key not in concrete_functions:
                    concrete_functions[cache_key] = _trace_signature(function, signature, use_xla=use_xla)
            return concrete_functions[cache_key](*tensors)

    return call_graph


_get_shared_traced_function = functools.cache(_make_traced_function)
