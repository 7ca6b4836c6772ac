"""The SavedModel's signatures. Each takes a batch and runs the model on one pair at a time, which bounds its memory."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfflow.evaluation.flow_colors import compute_color_scale, render_flow
from tfflow.export import codecs
from tfflow.models.base import FeatureMaps, FlowModel
from tfflow.runtime.convolution import wrap_for_export
from tfflow.runtime.tracing import disable_autograph

_FLOAT_IMAGES = tf.TensorSpec([None, None, None, 3])
_UINT8_IMAGES = tf.TensorSpec([None, None, None, 3], tf.uint8)
_FILES = tf.TensorSpec([None], tf.string)
_FILE = tf.TensorSpec([], tf.string)
_PAIR_OUTPUTS = {"flow": tf.TensorSpec([None, None, 2]), "confidence": tf.TensorSpec([None, None])}


def _assert_same_shape(tensor1: tf.Tensor, tensor2: tf.Tensor, *, quantity: str) -> tf.Operation:
    shape1 = tf.shape(tensor1)
    shape2 = tf.shape(tensor2)
    return tf.Assert(tf.reduce_all(shape1 == shape2), [f"first and second differ in {quantity}:", shape1, shape2])


def _map_over_batch(function: Callable[..., Any], batches: tuple[tf.Tensor, ...], output_signature: Any) -> Any:
    """Calls `function` on each sample of one or two `batches` in turn, and stacks the results."""
    size_check = tf.Assert(tf.shape(batches[0])[0] > 0, ["the batch is empty"])
    shape_check = _assert_same_shape(batches[0], batches[-1], quantity="shape")
    with tf.control_dependencies([size_check, shape_check]):
        checked_batches = [tf.identity(batch) for batch in batches]
    sample_fn = disable_autograph(lambda samples: function(*samples))
    return tf.map_fn(sample_fn, checked_batches, fn_output_signature=output_signature, parallel_iterations=1)


def _check_and_cast_images(images: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([codecs.assert_valid_size(tf.shape(images)[1:3])]):
        return tf.cast(images, tf.float32)


class ServingModule(tf.Module):
    """The exported module. The argument names of its signature functions are the keys of a request.

    It closes over the model without tracking it, so the export holds each weight once and no Keras objects.
    """

    def __init__(self, model: FlowModel) -> None:
        super().__init__()

        def estimate_pair(image1: tf.Tensor, image2: tf.Tensor) -> dict[str, tf.Tensor]:
            outputs = model([image1[None], image2[None]])
            return {name: outputs[name][0] for name in _PAIR_OUTPUTS}

        @wrap_for_export
        def estimate_batch(images1: tf.Tensor, images2: tf.Tensor) -> dict[str, tf.Tensor]:
            """Loops over the pairs, which also keeps TensorFlow from inferring shapes again for each signature."""
            return dict(_map_over_batch(estimate_pair, (images1, images2), _PAIR_OUTPUTS))

        @wrap_for_export
        def describe_image(image: tf.Tensor) -> FeatureMaps:
            return {stride: features[0] for stride, features in model.compute_descriptors(image[None]).items()}

        estimate_fn = tf.function(estimate_batch, autograph=False)
        self._estimate_fn = estimate_fn.get_concrete_function(_FLOAT_IMAGES, _FLOAT_IMAGES)
        self._describe_fn = describe_image
        feature_pyramid = model.feature_pyramid
        self._strides_and_channels = tuple(zip(feature_pyramid.strides, feature_pyramid.channels, strict=True))

    def _estimate_from_files(self, file1: tf.Tensor, file2: tf.Tensor) -> tf.Tensor:
        image1 = codecs.decode_image(file1)
        image2 = codecs.decode_image(file2)
        with tf.control_dependencies([_assert_same_shape(image1, image2, quantity="size")]):
            return self._estimate_fn(image1[None], image2[None])["flow"][0]

    @tf.function(input_signature=[_FILES, _FILES], autograph=False)
    def serve_flow_files(self, first_bytes: tf.Tensor, second_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        """Maps two batches of image files, string [B], to "flow_bytes": .flo files, string [B]."""

        def encode_flow(file1: tf.Tensor, file2: tf.Tensor) -> tf.Tensor:
            return codecs.encode_flo(self._estimate_from_files(file1, file2))

        return {"flow_bytes": _map_over_batch(encode_flow, (first_bytes, second_bytes), _FILE)}

    @tf.function(input_signature=[_FILES, _FILES], autograph=False)
    def serve_visualizations(self, first_bytes: tf.Tensor, second_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        """Maps two batches of image files, string [B], to "picture_bytes": color-coded flow as PNG, string [B]."""

        def encode_visualization(file1: tf.Tensor, file2: tf.Tensor) -> tf.Tensor:
            flow = self._estimate_from_files(file1, file2)
            scale = compute_color_scale(tf.reshape(flow, [-1, 2]))
            return tf.io.encode_png(render_flow(flow, scale), compression=1)

        return {"picture_bytes": _map_over_batch(encode_visualization, (first_bytes, second_bytes), _FILE)}

    @tf.function(input_signature=[_UINT8_IMAGES, _UINT8_IMAGES], autograph=False)
    def serve_tensors(self, first: tf.Tensor, second: tf.Tensor) -> dict[str, tf.Tensor]:
        """Maps RGB images, uint8 [B, H, W, 3], to float32 "flow" [B, H, W, 2] in px and "confidence" [B, H, W]."""
        return dict(self._estimate_fn(_check_and_cast_images(first), _check_and_cast_images(second)))

    @tf.function(input_signature=[_UINT8_IMAGES], autograph=False)
    def serve_descriptors(self, image: tf.Tensor) -> dict[str, tf.Tensor]:
        """Maps RGB images, uint8 [B, H, W, 3], to unit-length descriptors "stride4" etc., float32 [B, h, w, C]."""
        output_signature = {
            stride: tf.TensorSpec([None, None, channel_count]) for stride, channel_count in self._strides_and_channels
        }
        feature_maps = _map_over_batch(self._describe_fn, (_check_and_cast_images(image),), output_signature)
        return {f"stride{stride}": features for stride, features in feature_maps.items()}

    def get_signatures(self) -> dict[str, Any]:
        """Returns the served functions by signature name."""
        return {
            "serving_default": self.serve_flow_files,
            "picture": self.serve_visualizations,
            "tensors": self.serve_tensors,
            "describe": self.serve_descriptors,
        }
