"""Control flow that runs in Python for static shapes, and as TensorFlow ops for dynamic shapes.

The same code therefore traces to a graph without control flow for LiteRT and ONNX, and to a graph that accepts any
image size for TF Serving.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfflow.runtime.shapes import Dim, get_spatial_size, is_static

_CONSTANT_CACHE_SIZE = 256


def constant_fold(function: Callable[..., tf.Tensor]) -> Callable[..., Any]:
    """Wraps `function` so that static arguments give a static result.

    Args:
        function: A pure function of hashable values or tensors that returns a scalar or a short vector.

    Returns:
        A function that returns Python values if no argument holds a tensor, and scalar tensors otherwise. It returns a
        vector as a tuple.
    """

    @functools.lru_cache(maxsize=_CONSTANT_CACHE_SIZE)
    def evaluate_eagerly(*args: Any, **kwargs: Any) -> Any:
        with tf.init_scope():
            result = function(*args, **kwargs).numpy().tolist()
        return tuple(result) if isinstance(result, list) else result

    @functools.wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        if is_static(*tf.nest.flatten((args, kwargs))):
            return evaluate_eagerly(*args, **kwargs)
        result = function(*args, **kwargs)
        return tuple(tf.unstack(result)) if result.shape.rank else result

    return call_function


def select_branch[T](condition: bool | tf.Tensor, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
    """Calls `true_fn` or `false_fn`, through `tf.cond` only if `condition` is a tensor."""
    if tf.is_tensor(condition):
        result: T = tf.cond(condition, true_fn, false_fn)
        return result
    return true_fn() if condition else false_fn()


def _ensure_same_shapes[State](state: State, reference: State) -> State:
    def ensure_shape(tensor: tf.Tensor, reference_tensor: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tensor, reference_tensor.shape)

    result: State = tf.nest.map_structure(ensure_shape, state, reference)
    return result


def unroll_or_loop[State](count: int, body: Callable[[State], State], state: State) -> State:
    """Runs `state = body(state)` `count` times: unrolled for a static spatial size, else in a `tf.while_loop`.

    Args:
        count: The number of iterations.
        body: Computes the next state, with the same structure and shapes.
        state: The initial state, a nest of tensors [B, H, W, ...].

    Returns:
        The final state.
    """
    first_tensor = tf.nest.flatten(state)[0]
    if is_static(*get_spatial_size(first_tensor)):
        for _ in range(count):
            state = body(state)
        return state

    def run_iteration(index: tf.Tensor, loop_state: State) -> tuple[tf.Tensor, State]:
        return index + 1, _ensure_same_shapes(body(loop_state), loop_state)

    _, state = tf.while_loop(
        lambda index, _: index < count, run_iteration, (0, state), parallel_iterations=1, maximum_iterations=count
    )
    return state


def unroll_or_scan[State](
    count: Dim, body: Callable[[Dim, State], tuple[State, list[tf.Tensor]]], state: State, *, output_count: int
) -> tuple[State, list[tf.Tensor]]:
    """Runs `state, outputs = body(index, state)`: unrolled for a static `count`, else in a `tf.while_loop`.

    Args:
        count: The number of iterations.
        body: Computes the next state, with the same structure and shapes, and a list of float32 outputs.
        state: The initial state, a nest of tensors.
        output_count: The length of the list that `body` returns.

    Returns:
        The final state, and each output stacked over the iterations to float32 [count, ...].
    """
    if is_static(count):
        outputs_by_iteration = []
        for index in range(count):
            state, outputs = body(index, state)
            outputs_by_iteration.append(outputs)
        return state, [tf.stack(values) for values in zip(*outputs_by_iteration, strict=True)]

    def run_iteration(index: tf.Tensor, loop_state: State, arrays: list[tf.TensorArray]) -> tuple[object, ...]:
        next_state, outputs = body(index, loop_state)
        next_index = index + 1
        next_state = _ensure_same_shapes(next_state, loop_state)
        next_arrays = [array.write(index, output) for array, output in zip(arrays, outputs, strict=True)]
        return next_index, next_state, next_arrays

    empty_arrays = [tf.TensorArray(tf.float32, size=count) for _ in range(output_count)]
    _, state, output_arrays = tf.while_loop(
        lambda index, *_: index < count,
        run_iteration,
        (0, state, empty_arrays),
        parallel_iterations=1,
        maximum_iterations=count,
    )
    return state, [array.stack() for array in output_arrays]
