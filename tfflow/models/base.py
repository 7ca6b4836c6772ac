"""The interfaces that every architecture implements: descriptor network, decoder and flow model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.models.config import SIZE_MULTIPLE
from tfflow.models.serialization import NamedWeightsModel
from tfflow.ops import sampling
from tfflow.ops.global_matching import Matches
from tfflow.ops.normalization import normalize_image
from tfflow.runtime.devices import has_gpu
from tfflow.runtime.shapes import get_shape

MAX_BATCH_PIXELS = 500_000  # The total area of the first images of a batch. More would overflow a CPU's cache.
INITIAL_FLOW_STRIDE = 4  # The stride of a warm start's flow, and of `TrainingExample.initial_flow`.
OUTLIER_THRESHOLD = 3.0  # In pixels. Confidence is the probability that the endpoint error is below this.

_MASKED_DISTANCE = 8.0  # Twice the largest squared distance between unit vectors.
_POSITIVE_MASK_RADIUS = 1.25  # In feature-map pixels.
_INPUT_CHANNELS = (3, 3, 2)  # Of image1, image2 and the optional initial flow.

FeatureMaps = dict[int, tf.Tensor]  # By stride: float32 [B, H / stride, W / stride, C], with unit-length vectors.
MatchPair = tuple[Matches, Matches]  # The forward and the backward result of global matching.
Metrics = dict[str, tf.Tensor]


class FlowOutput(NamedTuple):
    """The result of a flow model.

    Attributes:
        flow: Float32 [B, H, W, 2], in pixels.
        confidence: Float32 [B, H, W], the probability that the endpoint error is below `OUTLIER_THRESHOLD`.
        occlusion: Bool [B, H, W].
    """

    flow: tf.Tensor
    confidence: tf.Tensor
    occlusion: tf.Tensor


class TrainingExample(NamedTuple):
    """A batch of image pairs with their ground truth. H and W are multiples of 32.

    Attributes:
        image1: Float32 [B, H, W, 3], standardized.
        image2: Float32 [B, H, W, 3], standardized.
        flow: Float32 [B, H, W, 2], in pixels.
        valid: Bool [B, H, W], where `flow` is known.
        occluded: Bool [B, H, W].
        initial_flow: Float32 [B, H/4, W/4, 2], in image pixels.
        update_fraction: Float32 [B] in [0, 1], the fraction of each stage's updates after which the next stage takes
            over. At 0 the second stage starts from `initial_flow`, and the later ones after one update.
        unpadded_fraction: Float32 [B, 2], the fractions of W and of H that are image rather than padding.
    """

    image1: tf.Tensor
    image2: tf.Tensor
    flow: tf.Tensor
    valid: tf.Tensor
    occluded: tf.Tensor
    initial_flow: tf.Tensor
    update_fraction: tf.Tensor
    unpadded_fraction: tf.Tensor


class LossOutput(NamedTuple):
    """The flow losses of a `TrainingExample`, and the inputs of a triplet loss on the same forward pass.

    Attributes:
        metrics: Float32 [B] by name, a value for each image pair. The total is "loss".
        feature_maps: The feature maps of image1 and of image2.
        anchor_weights: Float32 [B, H, W], the weight of each pixel as the anchor of a triplet.
    """

    metrics: Metrics
    feature_maps: tuple[FeatureMaps, FeatureMaps]
    anchor_weights: tf.Tensor


class Triplets(NamedTuple):
    """The triplets of a batch of image pairs of one size. Positions are (x, y) in pixels.

    Attributes:
        image1: Float32 [B, H, W, 3], standardized.
        image2: Float32 [B, H, W, 3], standardized.
        anchors: Float32 [B, N, 2], in image1.
        positives: Float32 [B, N, 2], in image2.
        negatives: For each stride of the network, float32 [B, N, K, 2] in image2.
    """

    image1: tf.Tensor
    image2: tf.Tensor
    anchors: tf.Tensor
    positives: tf.Tensor
    negatives: dict[int, tf.Tensor]


class Distances(NamedTuple):
    """Squared descriptor distances from the anchors of a `Triplets` batch, at one stride.

    Attributes:
        to_positive: Float32 [B * N].
        to_negatives: Float32 [B * N, K].
        to_all_pixels: Float32 [B * N, h * w], to every feature-map pixel of the anchor's image2, with a large value
            around the positive. It is None at strides that global matching does not use.
    """

    to_positive: tf.Tensor
    to_negatives: tf.Tensor
    to_all_pixels: tf.Tensor | None = None


def compute_batch_size(height: int, width: int) -> int:
    """Computes how many image pairs of this size fit in `MAX_BATCH_PIXELS`, which is at least 1."""
    pixel_count = max(1, height * width)
    return max(1, MAX_BATCH_PIXELS // pixel_count)


def normalize_features(features: tf.Tensor) -> tf.Tensor:
    """Scales the vectors of `features` [..., C] to unit length, in float32."""
    return tf.math.l2_normalize(tf.cast(features, tf.float32), axis=-1, epsilon=1e-6)


def compute_weighted_mean(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Computes each example's mean [B] of `values` under `weights`, both [B, H, W], or 0 if all its weights are 0."""
    return tf.math.divide_no_nan(tf.reduce_sum(values * weights, axis=[1, 2]), tf.reduce_sum(weights, axis=[1, 2]))


class DescriptorNetwork(keras.Model):
    """A network that maps image points to descriptors, for training, the distractor count and the paper's pipeline.

    Attributes:
        architecture: The name of the architecture in the registry.
        decoder_revision: Which pretrained decoder goes with these weights. The registry sets it.
        strides: The strides at which the network computes descriptors.
        descriptor_size: The length of the descriptor of one point.
        point_batch_size: The number of points for which one call of `describe_points` is most efficient.
        max_summary_points: The number of points that the summaries of one epoch can afford to describe.
    """

    architecture: str
    decoder_revision: int | None = None
    strides: tuple[int, ...]
    descriptor_size: int
    point_batch_size: int
    max_summary_points: int

    def get_architecture_config(self) -> dict[str, Any]:
        """Returns the JSON-serializable config that, with `architecture`, rebuilds this network."""
        return {}

    def prepare_image(self, image: tf.Tensor) -> Any:
        """Computes the input of `describe_points` from an RGB `image` [H, W, 3] of any size and value range."""
        raise NotImplementedError

    def describe_points(self, prepared: Any, points: tf.Tensor) -> tf.Tensor:
        """Computes the descriptors of points.

        Args:
            prepared: The result of `prepare_image`.
            points: Float32 [N, 2], (x, y) in pixels.

        Returns:
            Float32 [N, descriptor_size].
        """
        raise NotImplementedError

    def compute_distances(self, triplets: Sequence[Triplets], *, training: bool) -> dict[int, list[Distances]]:
        """Computes the distances of the `triplets` of each batch, indexed by stride and then by batch."""
        raise NotImplementedError


def _sample_features(feature_map: tf.Tensor, points: tf.Tensor, *, stride: int) -> tf.Tensor:
    """Samples a `feature_map` [B, h, w, C] at `points` [B, ..., 2] in image pixels, to [B, ..., C]."""
    return sampling.sample_points(feature_map, sampling.to_feature_coords(points, stride=stride))


def _compute_distances_to_all_pixels(anchors: tf.Tensor, features2: tf.Tensor, positive_coords: tf.Tensor) -> tf.Tensor:
    """Computes `Distances.to_all_pixels` from `anchors` [B, N, C] to `features2` [B, h, w, C]."""
    batch_size, height, width, channels = get_shape(features2)
    x, y = tf.split(tf.reshape(positive_coords, [-1, 2]), 2, axis=1)
    is_near_column = tf.abs(sampling.make_coords(width) - x) < _POSITIVE_MASK_RADIUS
    is_near_row = tf.abs(sampling.make_coords(height) - y) < _POSITIVE_MASK_RADIUS
    shape = [batch_size * anchors.shape[1], height * width]
    is_near_positive = tf.reshape(is_near_row[:, :, None] & is_near_column[:, None, :], shape)
    products = tf.matmul(-2 * anchors, tf.reshape(features2, [batch_size, -1, channels]), transpose_b=True)
    return tf.where(is_near_positive, _MASKED_DISTANCE, 2 + tf.reshape(products, shape))


def _compute_triplet_distances(
    triplets: Triplets, features1: tf.Tensor, features2: tf.Tensor, *, stride: int, include_all_pixels: bool
) -> Distances:
    """Computes the distances at one stride. Similarities are interpolated bilinearly, as in a flow update."""
    anchors = normalize_features(_sample_features(features1, triplets.anchors, stride=stride))
    points2 = tf.concat([triplets.positives[:, :, None], triplets.negatives[stride]], axis=2)
    descriptors2 = _sample_features(features2, points2, stride=stride)
    similarities = tf.reduce_sum(anchors[:, :, None] * descriptors2, axis=-1)
    squared_distances = 2 - 2 * tf.reshape(similarities, [-1, points2.shape[2]])
    to_all_pixels = None
    if include_all_pixels:
        positive_coords = sampling.to_feature_coords(triplets.positives, stride=stride)
        to_all_pixels = _compute_distances_to_all_pixels(anchors, features2, positive_coords)
    return Distances(squared_distances[:, 0], squared_distances[:, 1:], to_all_pixels)


def split_pair_batch[Nest](nest: Nest) -> tuple[Nest, Nest]:
    """Splits each tensor [2B, ...] of `nest`, with the first images before the second ones, to two [B, ...]."""
    halves = [tf.split(tensor, 2) for tensor in tf.nest.flatten(nest)]
    tensors1, tensors2 = zip(*halves, strict=True)
    return tf.nest.pack_sequence_as(nest, tensors1), tf.nest.pack_sequence_as(nest, tensors2)


def _make_edge_padding_indices(length: int | tf.Tensor) -> tf.Tensor:
    padded_length = length + -length % SIZE_MULTIPLE
    return tf.minimum(tf.range(padded_length), length - 1)


class FeatureEncoder(DescriptorNetwork):
    """A fully convolutional descriptor network, which computes dense feature maps of an entire image.

    Attributes:
        channels: The number of channels at each of the `strides`.
    """

    point_batch_size = 4096
    max_summary_points = 16_384

    def __init__(self, channels_by_stride: dict[int, int]) -> None:
        super().__init__(name="pyramid")
        self.strides = tuple(channels_by_stride)
        self.channels = tuple(channels_by_stride.values())
        self.descriptor_size = sum(self.channels)

    def compute_feature_maps(self, image: tf.Tensor) -> FeatureMaps:
        """Computes the feature maps of a standardized `image` [B, H, W, 3] whose H and W are multiples of 32."""
        raise NotImplementedError

    def compute_fine_feature_maps(self, image: tf.Tensor) -> FeatureMaps:
        """Computes feature maps like `compute_feature_maps`, the finest of which distinguishes adjacent pixels."""
        return self.compute_feature_maps(image)

    def prepare_image(self, image: tf.Tensor) -> FeatureMaps:
        height, width = get_shape(image)[:2]
        batch = normalize_image(image[None])
        batch = tf.gather(batch, _make_edge_padding_indices(height), axis=1)
        batch = tf.gather(batch, _make_edge_padding_indices(width), axis=2)
        return self.compute_fine_feature_maps(batch)

    def describe_points(self, prepared: FeatureMaps, points: tf.Tensor) -> tf.Tensor:
        """Concatenates the unit-length descriptors of `points` [N, 2] at all strides, finest first."""
        descriptors = [_sample_features(prepared[stride], points[None], stride=stride) for stride in sorted(prepared)]
        return tf.concat([normalize_features(descriptor[0]) for descriptor in descriptors], axis=-1)

    def compute_distances(self, triplets: Sequence[Triplets], *, training: bool) -> dict[int, list[Distances]]:
        """Computes the distances with one forward pass for each image, which serves all of its triplets."""
        batches = []
        for batch in triplets:
            feature_maps = self.compute_feature_maps(tf.concat([batch.image1, batch.image2], axis=0))
            batches.append((batch, *split_pair_batch(feature_maps)))
        return self.compute_distances_from_maps(batches)

    def compute_distances_from_maps(
        self, batches: Sequence[tuple[Triplets, FeatureMaps, FeatureMaps]]
    ) -> dict[int, list[Distances]]:
        """Computes triplet distances from existing feature maps.

        Args:
            batches: For each batch, its triplets and the feature maps [B, h, w, C] of image1 and of image2.

        Returns:
            The distances, indexed by the strides of the maps and then by batch. Only the coarsest stride, which
            global matching uses, has `to_all_pixels`.
        """
        strides = list(batches[0][1])
        distances = {}
        for stride in strides:
            is_coarsest = stride == max(strides)
            distances[stride] = [
                _compute_triplet_distances(
                    triplets, maps1[stride], maps2[stride], stride=stride, include_all_pixels=is_coarsest
                )
                for triplets, maps1, maps2 in batches
            ]
        return distances


class Decoder(keras.Model):
    """The networks of a flow model that turn the similarities of feature maps into flow.

    Attributes:
        architecture: The name of the architecture in the registry.
        strides: The strides of the feature maps that the decoder reads, from coarse to fine.
    """

    architecture: str
    strides: tuple[int, ...]

    def get_architecture_config(self) -> dict[str, Any]:
        """Returns the JSON-serializable config that, with `architecture`, rebuilds this network."""
        raise NotImplementedError


class Matcher(Protocol):
    """The steps from two batches of images to their flow. `FlowModel` documents each of them."""

    @property
    def uses_warm_start(self) -> bool: ...

    @property
    def is_pipelined(self) -> bool: ...

    def prepare_stream(self, encoded1: Any, encoded2: Any, /) -> None: ...

    def encode_image(self, image: tf.Tensor, /) -> Any: ...

    def match_features(self, encoded1: Any, encoded2: Any, /) -> Sequence[tuple[Any, Any]]: ...

    def estimate_flow(self, encoded1: Any, encoded2: Any, matches: Any, /) -> FlowOutput: ...

    def estimate_with_warm_start(
        self, encoded1: Any, encoded2: Any, match_fn: Callable[[], Any], previous_flow: tf.Tensor, /
    ) -> FlowOutput: ...


def _zero_unknown_vectors(flow: tf.Tensor) -> tf.Tensor:
    """Zeroes the vectors of `flow` [B, H, W, 2] that are NaN or longer than the image, as no-data markers are."""
    flow = tf.cast(flow, tf.float32)
    max_length = tf.reduce_max(sampling.get_extent(flow))
    is_known = tf.reduce_all(tf.abs(flow) <= max_length, axis=-1, keepdims=True)
    return tf.where(is_known, flow, 0.0)


def _check_input_shapes(shapes: Sequence[tf.TensorShape]) -> None:
    if len(shapes) in (2, 3) and shapes[0].rank == 4:
        shapes_and_channels = zip(shapes, _INPUT_CHANNELS, strict=False)
        if all(shape.is_compatible_with([*shapes[0][:3], channels]) for shape, channels in shapes_and_channels):
            return
    actual = ", ".join(map(str, shapes))
    raise InputError(f"expected [first, second], each [B, H, W, 3], and at most a flow [B, H, W, 2]; got {actual}")


class FlowModel(NamedWeightsModel):
    """A dense optical flow model.

    `model([image1, image2])` takes RGB images [B, H, W, 3] of any dtype and value range, and returns the fields of
    `FlowOutput` as a dict. An optional third input is an initial flow [B, H, W, 2], in pixels.

    A call runs `encode_image`, `match_features` and `estimate_flow`. Run them separately to encode a video frame only
    once, or to estimate both directions from one global matching.

    Attributes:
        architecture: The name of the architecture in the registry.
        feature_pyramid: The feature encoder.
        decoder: The networks that compute flow from the features.
        preset: The architecture's frozen description of resolutions and update counts.
    """

    architecture: str

    def __init__(self, feature_pyramid: FeatureEncoder, decoder: Decoder, preset: Any, **kwargs: Any) -> None:
        kwargs.setdefault("name", "tfflow")
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.feature_pyramid = feature_pyramid
        self.decoder = decoder
        self.preset = preset
        missing_strides = set(decoder.strides) - set(feature_pyramid.strides)
        if missing_strides:
            raise InputError(
                f"the decoder reads features at stride {min(missing_strides)},"
                f" but the feature pyramid has strides {feature_pyramid.strides}"
            )

    @property
    def uses_warm_start(self) -> bool:
        """Whether the result of `estimate_with_warm_start` depends on the previous flow."""
        return False

    @property
    def is_pipelined(self) -> bool:
        """Whether a stream should estimate consecutive pairs concurrently."""
        return False

    def prepare_stream(self, encoded1: Any, encoded2: Any) -> None:
        """Builds the graphs that a stream's later pairs need, by running them on its first pair."""

    def encode_image(self, image: tf.Tensor) -> Any:
        """Computes everything that depends on one image alone.

        Args:
            image: RGB [B, H, W, 3], of any size, dtype and value range.

        Returns:
            A nest of tensors, whose structure belongs to the architecture.
        """
        raise NotImplementedError

    def match_features(self, encoded1: Any, encoded2: Any) -> Sequence[MatchPair]:
        """Matches the coarsest features of two encoded images globally, in both directions, at each preset scale."""
        raise NotImplementedError

    def estimate_flow(
        self, encoded1: Any, encoded2: Any, matches: Sequence[MatchPair], initial_flow: tf.Tensor | None = None
    ) -> FlowOutput:
        """Estimates the flow from image1 to image2.

        Args:
            encoded1: The result of `encode_image` for image1.
            encoded2: The result of `encode_image` for image2.
            matches: The result of `match_features`.
            initial_flow: Float32 [B, H, W, 2] in pixels, or None.

        Returns:
            The outputs, at the size of the images.
        """
        raise NotImplementedError

    def estimate_with_warm_start(
        self, encoded1: Any, encoded2: Any, match_fn: Callable[[], Sequence[MatchPair]], previous_flow: tf.Tensor
    ) -> FlowOutput:
        """Estimates the flow of a pair of video frames. This default ignores `previous_flow`.

        Args:
            encoded1: The result of `encode_image` for image1.
            encoded2: The result of `encode_image` for image2.
            match_fn: Returns the result of `match_features`. A model calls it only if it needs global matching.
            previous_flow: Float32 [B, H, W, 2] in pixels, the flow from the preceding frame to image1.

        Returns:
            The outputs, at the size of the images.
        """
        return self.estimate_flow(encoded1, encoded2, match_fn())

    def compute_descriptors(self, image: tf.Tensor) -> FeatureMaps:
        """Computes the feature maps of an RGB `image` [B, H, W, 3], at the preset's working resolutions."""
        raise NotImplementedError

    def compute_losses(self, example: TrainingExample) -> LossOutput:
        """Computes the training loss of every update of the preset."""
        raise NotImplementedError

    def compute_zoomed_losses(self, example: TrainingExample) -> LossOutput:
        """Computes the loss of the coarsest stage alone, at twice the resolution. Errors are in `example`'s pixels."""
        raise InputError("--zoomed_pairs needs an architecture with a separate feature encoder for each stride")

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "architecture": self.architecture,
            "preset": dataclasses.asdict(self.preset),
            "feature_pyramid": self.feature_pyramid.get_architecture_config(),
            "decoder": self.decoder.get_architecture_config(),
        }

    def compute_output_spec(self, inputs: Sequence[keras.KerasTensor]) -> dict[str, keras.KerasTensor]:
        shape = inputs[0].shape[:3]
        output = FlowOutput(
            flow=keras.KerasTensor((*shape, 2)),
            confidence=keras.KerasTensor(shape),
            occlusion=keras.KerasTensor(shape, dtype="bool"),
        )
        return output._asdict()

    def call(self, inputs: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        shapes = [tensor.shape for tensor in tf.nest.flatten(inputs)]
        _check_input_shapes(shapes)
        if tf.executing_eagerly() and not has_gpu():
            batch_size, height, width, _ = shapes[0]
            chunk_size = compute_batch_size(height, width)
            if batch_size > chunk_size:
                return self._run_in_chunks(inputs, chunk_size=chunk_size)
        return self._run_batch(*inputs)

    def _run_in_chunks(self, inputs: Sequence[tf.Tensor], *, chunk_size: int) -> dict[str, tf.Tensor]:
        outputs = []
        for start in range(0, inputs[0].shape[0], chunk_size):
            chunk = [tensor[start : start + chunk_size] for tensor in inputs]
            outputs.append(self._run_batch(*chunk))
        return {name: tf.concat([output[name] for output in outputs], axis=0) for name in FlowOutput._fields}

    def _run_batch(
        self, image1: tf.Tensor, image2: tf.Tensor, initial_flow: tf.Tensor | None = None
    ) -> dict[str, tf.Tensor]:
        encoded1 = self.encode_image(tf.ensure_shape(image1, [None, None, None, 3]))
        encoded2 = self.encode_image(tf.ensure_shape(image2, [None, None, None, 3]))
        matches = self.match_features(encoded1, encoded2)
        if initial_flow is not None:
            initial_flow = _zero_unknown_vectors(initial_flow)
        return self.estimate_flow(encoded1, encoded2, matches, initial_flow)._asdict()
