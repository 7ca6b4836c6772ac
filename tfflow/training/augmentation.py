"""Turns a record into a training sample: crops, flips, color mixing, padding and an initial flow.

No shape depends on a random value, except under --turns, so XLA can compile `make_sample` for a fixed record size.
"""

from typing import NamedTuple

import tensorflow as tf

from tfflow.datasets.pair import PREVIOUS_FLOW_STRIDE
from tfflow.datasets.records import EncodedPng, Record
from tfflow.models.config import SIZE_MULTIPLE
from tfflow.models.registry import NETWORKS
from tfflow.ops import sampling
from tfflow.ops.normalization import standardize_image
from tfflow.runtime.shapes import get_spatial_size
from tfflow.training.config import TrainConfig
from tfflow.training.negative_sampling import sample_negative_noise
from tfflow.training.samples import RandomStream, TrainingSample, derive_seed

# (horizontal, vertical). Without --turns most crops stay upright, since the ground is usually at the bottom.
_UPRIGHT_FLIP_PROBABILITIES = (0.5, 0.15)
_UNIFORM_FLIP_PROBABILITIES = (0.5, 0.5)
_TRANSPOSE_PROBABILITY = 0.5
_GRAYSCALE_PROBABILITY = 0.3
_PADDING_PROBABILITY = 0.25  # for each axis
_PIXELS_PER_MATMUL_ROW = 8  # a matrix product with only three columns is slow

# Cumulative probabilities of the types of initial flow. The remaining 7% of the samples start from a wrong flow.
_ZERO_FLOW_THRESHOLD = 0.64
_PREVIOUS_FLOW_THRESHOLD = 0.88
_TRUE_FLOW_THRESHOLD = 0.93
# Probabilities that the levels run only a fraction of their updates, and the upper bound of that fraction.
_COLD_START_EARLY_EXIT_PROBABILITY = 0.2
_WARM_START_EARLY_EXIT_PROBABILITY = 0.6
_MAX_EARLY_EXIT_FRACTION = 0.7

_MIN_NOISE_SCALE = 0.03  # px
_MAX_NOISE_SCALE = 1.5  # px
_NOISE_CORRELATION_LENGTH = 8  # pixels of the stored previous flow
_PROBIT_SCALE = 1.7  # sigmoid(1.7 z) is nearly uniform for a standard normal z


def _add_estimation_noise(flow: tf.Tensor, sample_seed: tf.Tensor) -> tf.Tensor:
    """Blurs some edges of `flow` [1, h, w, 2], in px, and adds smooth, heavy-tailed noise, as an estimate has.

    A model that is trained only on exact initial flows carries its own errors from one pair to the next.
    """
    size = get_spatial_size(flow)
    height, width = size
    coarse_size = (height // _NOISE_CORRELATION_LENGTH + 2, width // _NOISE_CORRELATION_LENGTH + 2)
    seed = derive_seed(sample_seed, RandomStream.INITIAL_FLOW_NOISE)
    coarse_noise = tf.random.stateless_normal([2, *coarse_size, 2], seed)
    error_noise, blur_noise = tf.split(sampling.resize_bilinear(coarse_noise, size), 2)

    blurred_flow = sampling.resize_bilinear(sampling.resize_bilinear(flow, coarse_size), size)
    blur_weight = tf.clip_by_value(2 * blur_noise[..., :1] - 1, 0, 1)

    exponent = tf.sigmoid(_PROBIT_SCALE * coarse_noise[1, 0, 0, 1])
    noise_scale = _MIN_NOISE_SCALE * (_MAX_NOISE_SCALE / _MIN_NOISE_SCALE) ** exponent
    return flow + blur_weight * (blurred_flow - flow) + noise_scale * (error_noise + 2 * error_noise**3)


def _predict_from_previous_flow(
    record: Record[EncodedPng], sample_seed: tf.Tensor, *, fallback_scale: tf.Tensor
) -> tf.Tensor:
    """Forward-warps the previous pair's flow to [H, W, 2], in px. Without one, scales the record's own flow."""

    def warp_previous_flow() -> tf.Tensor:
        noisy_flow = _add_estimation_noise(record.earlier[None], sample_seed)
        warped_flow = PREVIOUS_FLOW_STRIDE * sampling.forward_warp_flow(noisy_flow / PREVIOUS_FLOW_STRIDE)
        return sampling.resize_bilinear(warped_flow, tf.unstack(tf.shape(record.flow)[:2]))[0]

    return tf.cond(tf.size(record.earlier) > 0, warp_previous_flow, lambda: fallback_scale * record.flow)


def _sample_initial_flow(
    record: Record[EncodedPng], sample_seed: tf.Tensor, *, crop_offset: tf.Tensor, skip_coarsest_probability: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Samples an initial flow: zero, the previous pair's flow, the true flow or a wrong one.

    Args:
        record: The uncropped pair.
        sample_seed: int64 [2].
        crop_offset: float32 [2] in px, what the two crops' different origins add to the record's flow.
        skip_coarsest_probability: The probability that a previous or true flow gets an update fraction of 0.

    Returns:
        The initial flow, float32 [H, W, 2] in px and not yet cropped, and the update fraction, a float32 scalar.
    """
    uniform_values = tf.random.stateless_uniform([4], derive_seed(sample_seed, RandomStream.INITIAL_FLOW))
    type_value, scale_value, early_exit_value, fraction_value = tf.unstack(uniform_values)
    is_cold_start = type_value < _ZERO_FLOW_THRESHOLD

    def make_previous_flow() -> tf.Tensor:
        return _predict_from_previous_flow(record, sample_seed, fallback_scale=0.5 + scale_value) + crop_offset

    def make_wrong_flow() -> tf.Tensor:
        return tf.reverse(record.flow, axis=[0, 1]) * (2 * scale_value - 1)

    initial_flow = tf.case(
        [
            (is_cold_start, lambda: tf.zeros_like(record.flow)),
            (type_value < _PREVIOUS_FLOW_THRESHOLD, make_previous_flow),
            (type_value < _TRUE_FLOW_THRESHOLD, lambda: record.flow + crop_offset),
        ],
        default=make_wrong_flow,
    )

    early_exit_probability = tf.where(
        is_cold_start, _COLD_START_EARLY_EXIT_PROBABILITY, _WARM_START_EARLY_EXIT_PROBABILITY
    )
    exits_early = early_exit_value < early_exit_probability
    update_fraction = tf.where(exits_early, _MAX_EARLY_EXIT_FRACTION * fraction_value, 1.0)
    is_valid_warm_start = ~is_cold_start & (type_value < _TRUE_FLOW_THRESHOLD)
    skips_coarsest_level = is_valid_warm_start & (early_exit_value < skip_coarsest_probability)
    return initial_flow, tf.where(skips_coarsest_level, 0.0, update_fraction)


def _gather_grid(dense_map: tf.Tensor, *, columns: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Selects the pixels of `dense_map` [H, W, ...] at the integer-valued, float32 `rows` [h] and `columns` [w]."""
    selected_rows = tf.gather(dense_map, tf.cast(rows, tf.int32))
    return tf.gather(selected_rows, tf.cast(columns, tf.int32), axis=1)


class _CropGeometry(NamedTuple):
    """The crops of both images. Each field is [2], in (x, y) order; lengths are float32, in px."""

    origin1: tf.Tensor
    origin2: tf.Tensor
    extent: tf.Tensor
    flips: tf.Tensor  # bool

    @property
    def offset(self) -> tf.Tensor:
        """What the different origins add to a flow vector, before flipping."""
        return self.origin1 - self.origin2

    def crop_map(self, dense_map: tf.Tensor, origin: tf.Tensor) -> tf.Tensor:
        """Crops `dense_map` [H, W, ...] at `origin` and flips it."""
        columns, rows = map(sampling.make_coords, tf.unstack(self.extent))
        first_x, first_y = tf.unstack(origin + self.flip_coords(tf.zeros([2])))
        step_x, step_y = tf.unstack(self.flip_vectors(tf.ones([2])))
        return _gather_grid(dense_map, columns=first_x + step_x * columns, rows=first_y + step_y * rows)

    def flip_coords(self, coords: tf.Tensor) -> tf.Tensor:
        return tf.where(self.flips, self.extent - 1 - coords, coords)

    def flip_vectors(self, vectors: tf.Tensor) -> tf.Tensor:
        return vectors * tf.where(self.flips, -1.0, 1.0)


def _is_in_bounds(coords: tf.Tensor, extent: tf.Tensor) -> tf.Tensor:
    x = coords[..., 0]
    y = coords[..., 1]
    return (x >= 0) & (y >= 0) & (x <= extent[0] - 1) & (y <= extent[1] - 1)


def _sample_index(count: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform([], seed, minval=0, maxval=count, dtype=tf.int32)


def _sample_crop_origins(
    triplets: tf.Tensor, sample_seed: tf.Tensor, *, crop_extent: tf.Tensor, max_origin: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Samples the top-left corners [2], in px, of two crops that contain a random triplet's anchor and its match.

    The second crop is shifted from the first only as far as the match requires. For any motion shorter than the crop,
    it therefore also contains the anchor's own position, near which interleaving samples its negatives.
    """
    triplet_index = _sample_index(tf.shape(triplets)[0], derive_seed(sample_seed, RandomStream.CROP_TRIPLET))
    anchor, match, _ = tf.unstack(tf.gather(triplets, triplet_index))  # XLA would make a slice's index a constant

    anchor_fraction = tf.random.stateless_uniform([2], derive_seed(sample_seed, RandomStream.CROP_ORIGIN))
    origin1 = tf.clip_by_value(anchor - tf.floor(anchor_fraction * crop_extent), 0.0, max_origin)

    max_margin = crop_extent - 1 - tf.math.ceil(tf.abs(match - anchor))
    margin = tf.floor(tf.clip_by_value(max_margin, 0.0, crop_extent / 4))
    min_origin2 = tf.math.ceil(match) - (crop_extent - 1) + margin
    max_origin2 = tf.floor(match) - margin
    origin2 = tf.clip_by_value(origin1, min_origin2, max_origin2)
    return origin1, tf.clip_by_value(origin2, 0.0, max_origin)


def _sample_crop_geometry(
    record: Record[EncodedPng], sample_seed: tf.Tensor, config: TrainConfig, *, allow_flips: bool
) -> _CropGeometry:
    image_extent = record.first.read_extent()
    max_extent = tf.constant([config.crop_width, config.crop_height], tf.float32)
    crop_extent = tf.minimum(image_extent, max_extent) // SIZE_MULTIPLE * SIZE_MULTIPLE
    origin1, origin2 = _sample_crop_origins(
        record.triplets, sample_seed, crop_extent=crop_extent, max_origin=image_extent - crop_extent
    )
    flip_probabilities = _UNIFORM_FLIP_PROBABILITIES if config.use_rotations else _UPRIGHT_FLIP_PROBABILITIES
    flip_values = tf.random.stateless_uniform([2], derive_seed(sample_seed, RandomStream.FLIPS))
    flips = (flip_values < flip_probabilities) & allow_flips
    return _CropGeometry(origin1=origin1, origin2=origin2, extent=crop_extent, flips=flips)


def _select_triplets(triplets: tf.Tensor, crop: _CropGeometry, sample_seed: tf.Tensor, *, count: int) -> tf.Tensor:
    """Selects `count` of the `triplets` [N, 3, 2] whose anchor and match are in the crops, in unflipped crop px."""
    triplets = triplets - tf.stack([crop.origin1, crop.origin2, crop.origin2])
    is_in_crops = _is_in_bounds(triplets[:, 0], crop.extent) & _is_in_bounds(triplets[:, 1], crop.extent)
    cumulative_counts = tf.cumsum(tf.cast(is_in_crops, tf.int32))
    # A record stores its triplets in random order, so a cyclic slice of the available ones is a random subset.
    available_count = cumulative_counts[-1]
    start_rank = _sample_index(available_count, derive_seed(sample_seed, RandomStream.ANCHORS))
    ranks = (start_rank + tf.range(count)) % available_count
    return tf.gather(triplets, tf.searchsorted(cumulative_counts, ranks, side="right"))


def _mix_color_channels(image: tf.Tensor, sample_seed: tf.Tensor) -> tf.Tensor:
    """Permutes the channels of `image` [H, W, 3] randomly, or replaces each by their mean."""
    uniform_values = tf.random.stateless_uniform([4], derive_seed(sample_seed, RandomStream.CHANNELS))
    permutation_matrix = tf.one_hot(tf.argsort(uniform_values[:3]), 3)
    color_matrix = tf.where(uniform_values[3] < _GRAYSCALE_PROBABILITY, 1 / 3, permutation_matrix)
    row_length = 3 * _PIXELS_PER_MATMUL_ROW
    blocks = tf.eye(_PIXELS_PER_MATMUL_ROW)[:, None, :, None] * color_matrix[:, None]
    block_diagonal = tf.reshape(blocks, [row_length, row_length])
    mixed = tf.matmul(tf.reshape(image, [-1, row_length]), block_diagonal)
    return tf.ensure_shape(tf.reshape(mixed, tf.shape(image)), image.shape)


def _transpose_randomly(sample: TrainingSample, sample_seed: tf.Tensor) -> TrainingSample:
    """Swaps x and y in half of the samples. With the flips, this yields every rotation by a multiple of 90 degrees."""
    uniform_value = tf.random.stateless_uniform([], derive_seed(sample_seed, RandomStream.TRANSPOSE))
    axis_order = tf.where(uniform_value < _TRANSPOSE_PROBABILITY, [1, 0], [0, 1])

    def transpose_map(dense_map: tf.Tensor) -> tf.Tensor:
        transposed = tf.transpose(dense_map, tf.concat([axis_order, [2]], axis=0))
        return tf.ensure_shape(transposed, [None, None, dense_map.shape[2]])

    def reorder_components(vectors: tf.Tensor) -> tf.Tensor:
        return tf.gather(vectors, axis_order, axis=-1)

    return sample._replace(
        image1=transpose_map(sample.image1),
        image2=transpose_map(sample.image2),
        flow=reorder_components(transpose_map(sample.flow)),
        valid=tf.transpose(sample.valid, axis_order),
        occluded=tf.transpose(sample.occluded, axis_order),
        triplets=reorder_components(sample.triplets),
        zero_motion_coords=reorder_components(sample.zero_motion_coords),
        initial_flow=reorder_components(transpose_map(sample.initial_flow)),
    )


def _pad_randomly(sample: TrainingSample, sample_seed: tf.Tensor) -> TrainingSample:
    """Replaces the last rows and columns of some samples by edge padding, as the model applies it in inference."""
    uniform_values = tf.random.stateless_uniform([2, 2], derive_seed(sample_seed, RandomStream.PADDING))
    extent = sampling.get_extent(sample.image1)
    padding = tf.floor(uniform_values[0] * tf.minimum(extent / 4, SIZE_MULTIPLE))
    is_padded = uniform_values[1] < _PADDING_PROBABILITY
    unpadded_extent = extent - tf.where(is_padded, padding, 0.0)
    columns, rows = (tf.minimum(sampling.make_coords(extent[axis]), unpadded_extent[axis] - 1) for axis in range(2))

    coords = sampling.make_coords_grid_like(sample.flow[None])
    valid = sample.valid & _is_in_bounds(coords, unpadded_extent)
    is_match_in_bounds = _is_in_bounds(coords + sample.flow, unpadded_extent)
    return sample._replace(
        image1=_gather_grid(sample.image1, columns=columns, rows=rows),
        image2=_gather_grid(sample.image2, columns=columns, rows=rows),
        valid=valid,
        occluded=valid & (sample.occluded | ~is_match_in_bounds),
        unpadded_fraction=unpadded_extent / extent,
    )


def make_sample(
    record: Record[EncodedPng],
    sample_seed: tf.Tensor,
    config: TrainConfig,
    *,
    augment: bool,
    simulate_padding: bool = False,
) -> TrainingSample:
    """Decodes a record and crops it, deterministically for a given seed.

    Args:
        record: The result of `parse_record_lazily`.
        sample_seed: int64 [2], from `make_sample_seed`.
        config: The run's options.
        augment: Whether to flip, transpose and mix colors, and to sample an initial flow for the decoder.
        simulate_padding: Whether to pad some samples, for a model that pads its inputs.

    Returns:
        A sample whose height and width are multiples of 32 px.
    """
    crop = _sample_crop_geometry(record, sample_seed, config, allow_flips=augment)

    def decode_image(encoded_image: EncodedPng, origin: tf.Tensor) -> tf.Tensor:
        image = encoded_image.decode_image(lambda full_image: crop.crop_map(full_image, origin))
        if augment and NETWORKS[config.network].uses_color:
            image = _mix_color_channels(image, sample_seed)
        return standardize_image(image[None])[0]

    triplets = _select_triplets(record.triplets, crop, sample_seed, count=config.anchor_count)
    flow = crop.flip_vectors(crop.crop_map(record.flow, crop.origin1) + crop.offset)
    valid = crop.crop_map(record.valid, crop.origin1)
    is_match_in_crop = _is_in_bounds(sampling.make_coords_grid_like(flow[None]) + flow, crop.extent)
    occluded = valid & (crop.crop_map(record.occluded, crop.origin1) | ~is_match_in_crop)

    if augment and config.trains_decoder:
        initial_flow, update_fraction = _sample_initial_flow(
            record, sample_seed, crop_offset=crop.offset, skip_coarsest_probability=config.skip_coarsest_probability
        )
    else:
        initial_flow = tf.zeros_like(record.flow)
        update_fraction = tf.ones([])

    sample = TrainingSample(
        negative_noise=sample_negative_noise(sample_seed, config),
        image1=decode_image(record.first, crop.origin1),
        image2=decode_image(record.second, crop.origin2),
        flow=flow,
        valid=valid,
        occluded=occluded,
        triplets=crop.flip_coords(triplets),
        zero_motion_coords=crop.flip_coords(triplets[:, 0] + crop.offset),
        initial_flow=crop.flip_vectors(crop.crop_map(initial_flow, crop.origin1)),
        update_fraction=update_fraction,
        unpadded_fraction=tf.ones([2]),
    )
    if augment and config.use_rotations:
        sample = _transpose_randomly(sample, sample_seed)
    if simulate_padding:
        sample = _pad_randomly(sample, sample_seed)
    return sample
