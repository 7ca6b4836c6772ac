"""Conversion of the model at one image size to a LiteRT or ONNX file, which runs without TensorFlow."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

from tfflow.core.errors import InputError
from tfflow.core.lazy import tf

_PAIR_INPUT_NAMES = ("first", "second")
_PAIR_OUTPUT_NAMES = ("flow", "confidence")
_OUTPUT_ORDER = ("flow", "confidence", "occlusion", "next_state")


def _convert_to_litert(function: Any) -> bytes:
    from tfflow.export import litert_graph

    module = tf.Module()
    module.function = function
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function.get_concrete_function()], module)
    return litert_graph.rewrite_model(converter.convert())


def _convert_to_onnx(function: Any) -> bytes:
    from tfflow.export.onnx_graph import conversion

    concrete_function = function.get_concrete_function()
    output_names = sorted(concrete_function.structured_outputs, key=_OUTPUT_ORDER.index)
    return conversion.convert_function(concrete_function, output_names)


class _Format(NamedTuple):
    convert: Callable[[Any], bytes]  # takes a `tf.function` with static shapes and constant weights
    required_package: str


FORMATS = {
    "litert": _Format(convert=_convert_to_litert, required_package="ai_edge_litert"),
    "onnx": _Format(convert=_convert_to_onnx, required_package="tf2onnx"),
}


def check_converter_installed(format_name: str) -> None:
    """Raises InputError if the package that converts to `format_name` is missing."""
    if not importlib.util.find_spec(FORMATS[format_name].required_package):
        raise InputError(f'the {format_name} format needs its extra: pip install "tfflow[{format_name}]"')


def make_fixed_size_function(model: Any, *, width: int, height: int) -> Any:
    """Wraps a flow model in a `tf.function` with static shapes.

    Args:
        model: The flow model.
        width: The image width, in px.
        height: The image height, in px.

    Returns:
        A function from `first` and `second`, float32 RGB [1, height, width, 3], to a dict of "flow"
        [1, height, width, 2] in px and "confidence" [1, height, width].
    """
    from tfflow.runtime.convolution import wrap_for_export

    @wrap_for_export
    def compute_flow(first: tf.Tensor, second: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = model([first, second])
        return {name: outputs[name] for name in _PAIR_OUTPUT_NAMES}

    signature = [tf.TensorSpec([1, height, width, 3], name=name) for name in _PAIR_INPUT_NAMES]
    return tf.function(compute_flow, input_signature=signature, autograph=False)


def make_streaming_function(model: Any, *, width: int, height: int) -> Any:
    """Wraps the step of a frame stream in a `tf.function` with static shapes.

    The tensors of the state are packed into one, so a caller's loop does not depend on the preset or the release.

    Args:
        model: The flow model.
        width: The frame width, in px.
        height: The frame height, in px.

    Returns:
        A function from `image`, float32 RGB [1, height, width, 3], and `state`, float32 [1, N], to a dict of the fields
        of `FlowOutput` and "next_state".

    Raises:
        InputError: If the model's architecture has no stream step.
    """
    from tfflow.models.pyramid import streaming
    from tfflow.models.pyramid.model import PyramidFlowModel
    from tfflow.runtime.convolution import wrap_for_export

    if not isinstance(model, PyramidFlowModel):
        raise InputError("--streaming does not support weights of release 0.3.0; export them without --streaming")
    initial_state = streaming.make_initial_state(model, height=height, width=width)
    shapes = [tensor.shape for tensor in tf.nest.flatten(initial_state)]
    sizes = [shape.num_elements() for shape in shapes]

    @wrap_for_export
    def advance_stream(image: tf.Tensor, state: tf.Tensor) -> dict[str, tf.Tensor]:
        tensors = list(map(tf.reshape, tf.split(state, sizes, axis=1), shapes, strict=True))
        output, next_state = streaming.advance_stream(model, image, tf.nest.pack_sequence_as(initial_state, tensors))
        next_tensors = [tf.reshape(tensor, [1, -1]) for tensor in tf.nest.flatten(next_state)]
        return output._asdict() | {"next_state": tf.concat(next_tensors, axis=1)}

    signature = [tf.TensorSpec([1, height, width, 3], name="image"), tf.TensorSpec([1, sum(sizes)], name="state")]
    return tf.function(advance_stream, input_signature=signature, autograph=False)


def convert_model(model: Any, format_name: str, *, width: int, height: int, is_streaming: bool = False) -> bytes:
    """Returns the file of a flow model in one of `FORMATS`, for a pair or a stream of images of `width` x `height`."""
    make_function = make_streaming_function if is_streaming else make_fixed_size_function
    return FORMATS[format_name].convert(make_function(model, width=width, height=height))
