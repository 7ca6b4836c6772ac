"""Template matching for small objects with large displacements.

A coarse descriptor of such an object mostly describes its background, so global matching misses it. The object then
appears as a textured region that the flow does not explain. A few of those keypoints are matched by their own pixels,
and a match is accepted only if its mismatch is low, it passes a ratio test, and no other vector ends at its target.

Each pair has its own templates to convolve with, so all functions but `recover_small_objects` have no batch axis.
"""

from collections.abc import Callable

import tensorflow as tf

from tfflow.ops import sampling
from tfflow.runtime.control_flow import select_branch, unroll_or_scan
from tfflow.runtime.convolution import apply_conv2d
from tfflow.runtime.shapes import get_shape, is_static

STRIDE = 4  # of the flow
_KEYPOINT_COUNT = 12
_PATCH_SIZE = 16  # px
_PROPAGATION_RADIUS = 48.0  # px around a keypoint within which pixels may adopt its vector
_NOISE_LEVEL = 0.03  # in image standard deviations; weaker detail counts as none
_MAX_EXPLAINED_MISMATCH = 0.4
_MAX_MATCH_MISMATCH = 0.15
_MIN_TRUSTED_LOGIT = 2.0  # from this confidence logit on, the decoder's flow is kept whatever its mismatch
_MIN_MISMATCH_RATIO = 3.0  # of the second-best match to the best
_SUPPRESSION_RADIUS = 3  # around the best match, in pixels at stride 2
_MASK_PENALTY = 1e6  # subtracted from the score of an excluded position
_SUBPIXEL_OFFSETS = tuple((dx / 2, dy / 2) for dx, dy in sampling.make_window_offsets(2))  # px


def _to_feature_map(field: tf.Tensor) -> tf.Tensor:
    return tf.reshape(field, [1, *get_shape(field), 1])


def _apply_box_filter(field: tf.Tensor, *, size: int, stride: int = 1) -> tf.Tensor:
    """Averages [h, w] over squares. Pooling one channel is slow, so each axis is pooled with the other as channels."""
    for _ in range(2):
        height, width = get_shape(field)
        pooled = tf.nn.avg_pool2d(tf.reshape(field, [1, height, 1, width]), (size, 1), (stride, 1), "SAME")
        field = tf.transpose(tf.squeeze(pooled, (0, 2)))
    return field


def _upsample_field(field: tf.Tensor, *, factor: int) -> tf.Tensor:
    return tf.squeeze(sampling.upsample_bilinear(_to_feature_map(field), factor=factor), (0, 3))


def _make_coords_grid(field: tf.Tensor) -> tf.Tensor:
    height, width = get_shape(field)[:2]
    return sampling.make_coords_grid(height, width)


def _apply_band_pass(image: tf.Tensor) -> tf.Tensor:
    """Removes the pixel noise and the shading from a grayscale image [H, W]."""
    row_sums = image + tf.concat([image[1:], image[-1:]], axis=0)  # faster than pooling
    blurred = (row_sums + tf.concat([row_sums[:, 1:], row_sums[:, -1:]], axis=1)) / 4
    shading = _apply_box_filter(_apply_box_filter(image, size=4, stride=4), size=3)
    return blurred - _upsample_field(shading, factor=4)


def _compute_mismatch(image1: tf.Tensor, image2: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Computes the normalized photometric error of a flow.

    Args:
        image1: Float32 [H, W], band-passed.
        image2: Float32 [H, W], band-passed.
        flow: Float32 [H/4, W/4, 2], in px.

    Returns:
        Float32 [H/4, W/4]: near 0 where the images agree or have no texture, and near 1 where they are unrelated.
    """
    source = image1[::2, ::2]
    stride2_flow = tf.nn.depth_to_space(tf.concat([flow / 2] * 4, axis=-1)[None], 2)
    x, y = sampling.compute_target_coords(stride2_flow)
    target = tf.squeeze(sampling.sample_bilinear(image2[None], 2 * x, 2 * y), 0)
    squared_error = _apply_box_filter(tf.square(source - target), size=4, stride=2)
    energy = _apply_box_filter(source * source + target * target, size=4, stride=2)
    return squared_error / (energy + 2 * _NOISE_LEVEL**2)


def _detect_keypoints(mismatch: tf.Tensor) -> tf.Tensor:
    """Returns the (x, y) of the largest local maxima of `mismatch` [h, w], as float32 [K, 2] in even px."""
    smoothed = _apply_box_filter(mismatch, size=5)
    local_max = tf.squeeze(tf.nn.max_pool2d(_to_feature_map(smoothed), 3, 1, "SAME"), (0, 3))
    peaks = tf.where(smoothed >= local_max, smoothed, 0.0)
    flat_indices = tf.math.top_k(tf.reshape(peaks, [-1]), _KEYPOINT_COUNT).indices
    return STRIDE * tf.gather(tf.reshape(_make_coords_grid(peaks), [-1, 2]), flat_indices) + STRIDE // 2


def _compute_unmatched_mask(flow: tf.Tensor, mismatch: tf.Tensor) -> tf.Tensor:
    """Returns float32 [2h, 2w]: 1 at the positions in image 2 where few vectors of low `mismatch` [h, w] end."""
    height, width = get_shape(mismatch)
    column_count, row_count = tf.unstack(sampling.get_extent(flow))
    x, y = tf.unstack(tf.round(_make_coords_grid(flow) + flow / STRIDE), axis=-1)
    is_matched = (mismatch < _MAX_EXPLAINED_MISMATCH) & (x >= 0) & (x < column_count) & (y >= 0) & (y < row_count)
    flat_indices = tf.cast(tf.reshape(tf.where(is_matched, y * column_count + x, 0.0), [-1, 1]), tf.int32)
    increments = tf.reshape(tf.cast(is_matched, tf.float32), [-1])
    counts = tf.tensor_scatter_nd_add(tf.zeros([height * width]), flat_indices, increments)
    density = _apply_box_filter(tf.reshape(counts, [height, width]), size=3)
    return tf.cast(_upsample_field(density, factor=2) < 0.5, tf.float32)


def _extract_patches(image: tf.Tensor, centers: tf.Tensor, *, step: int) -> tf.Tensor:
    """Samples every `step`th pixel around `centers` [K, 2], as [K, n * n]. Index n/2 - 1 of a side is the center."""
    side = _PATCH_SIZE // step
    offsets = tf.reshape(step * (sampling.make_coords_grid(side, side) + 1 - side / 2), [-1, 2])
    return sampling.sample_points_unbatched(image, centers[:, None] + offsets)


def _locate_maxima(scores: tf.Tensor) -> tf.Tensor:
    """Returns the (x, y) of the maximum of each of `scores` [K, h, w], as float32 [K, 2]."""
    x = tf.argmax(tf.reduce_max(scores, axis=1), axis=1)
    y = tf.argmax(tf.reduce_max(scores, axis=2), axis=1)
    return tf.cast(tf.stack([x, y], axis=-1), tf.float32)


def _correlate_templates(image1: tf.Tensor, image2: tf.Tensor, keypoints: tf.Tensor) -> tf.Tensor:
    """Computes the normalized cross-correlation [K, H/2, W/2] of each keypoint's patch with `image2`."""
    side = _PATCH_SIZE // 2
    subsampled = image2[::2, ::2]
    templates = tf.reshape(tf.transpose(_extract_patches(image1, keypoints, step=2)), [side, side, 1, _KEYPOINT_COUNT])
    products = tf.squeeze(apply_conv2d(_to_feature_map(subsampled), templates, stride=1, padding="SAME"), 0)
    energy = _apply_box_filter(subsampled * subsampled, size=side)
    return tf.transpose(products, [2, 0, 1]) * tf.math.rsqrt(energy + _NOISE_LEVEL**2)


def _suppress_matches(scores: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Lowers `scores` [K, h, w] in a square around each of `positions` [K, 2]."""
    _, height, width = get_shape(scores)
    is_near_x = tf.abs(sampling.make_coords(width) - positions[:, 0, None]) < _SUPPRESSION_RADIUS
    is_near_y = tf.abs(sampling.make_coords(height) - positions[:, 1, None]) < _SUPPRESSION_RADIUS
    row_penalties = _MASK_PENALTY * tf.cast(is_near_y, tf.float32)[:, :, None]
    return scores - tf.matmul(row_penalties, tf.cast(is_near_x, tf.float32)[:, None])


def _match_keypoints(
    image1: tf.Tensor, image2: tf.Tensor, keypoints: tf.Tensor, unmatched_mask: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the displacement of each keypoint, float32 [K, 2] in px, and whether it is valid, bool [K]."""
    scores = _correlate_templates(image1, image2, keypoints)
    best_positions = _locate_maxima(scores + _MASK_PENALTY * (unmatched_mask - 1))
    second_best_positions = _locate_maxima(_suppress_matches(scores, best_positions))
    patches1 = _extract_patches(image1, keypoints, step=1)[:, None]

    def compute_subpixel_mismatches(positions: tf.Tensor) -> tf.Tensor:
        centers = tf.reshape(2 * positions[:, None] + _SUBPIXEL_OFFSETS, [-1, 2])
        patches2 = _extract_patches(image2, centers, step=1)
        patches2 = tf.reshape(patches2, [_KEYPOINT_COUNT, len(_SUBPIXEL_OFFSETS), _PATCH_SIZE**2])
        energy = tf.reduce_mean(patches1 * patches1 + patches2 * patches2, axis=-1)
        squared_error = tf.reduce_mean(tf.square(patches1 - patches2), axis=-1)
        return (squared_error + _NOISE_LEVEL**2) / (energy + _NOISE_LEVEL**2)

    mismatches = compute_subpixel_mismatches(best_positions)
    best_mismatch = tf.reduce_min(mismatches, axis=-1)
    second_best_mismatch = tf.reduce_min(compute_subpixel_mismatches(second_best_positions), axis=-1)
    subpixel_offsets = tf.gather(tf.constant(_SUBPIXEL_OFFSETS), tf.argmin(mismatches, axis=-1))
    displacements = 2 * best_positions + subpixel_offsets - keypoints
    is_unmatched = sampling.sample_points_unbatched(unmatched_mask, best_positions) > 0.5
    is_distinct = second_best_mismatch > _MIN_MISMATCH_RATIO * best_mismatch
    return displacements, is_unmatched & (best_mismatch < _MAX_MATCH_MISMATCH) & is_distinct


def _recover_in_pair(image1: tf.Tensor, image2: tf.Tensor, flow: tf.Tensor, confidence_logits: tf.Tensor) -> tf.Tensor:
    image1 = _apply_band_pass(image1)
    image2 = _apply_band_pass(image2)
    detached_flow = tf.stop_gradient(flow)
    mismatch = _compute_mismatch(image1, image2, detached_flow)
    untrusted_mismatch = tf.where(confidence_logits < _MIN_TRUSTED_LOGIT, mismatch, 0.0)
    keypoints = _detect_keypoints(untrusted_mismatch)
    local_mismatch = _apply_box_filter(untrusted_mismatch, size=3)
    is_unexplained = sampling.sample_points_unbatched(local_mismatch, keypoints / STRIDE) > _MAX_EXPLAINED_MISMATCH

    def update_if_any(mask: tf.Tensor, compute_flow: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Skips `compute_flow` for an empty `mask`, which only saves time."""
        return select_branch(is_static(*get_shape(flow)) or tf.reduce_any(mask), compute_flow, lambda: flow)

    def propagate_displacements(displacements: tf.Tensor, is_accepted: tf.Tensor) -> tf.Tensor:
        x, y = tf.split(STRIDE * _make_coords_grid(flow), 2, axis=-1)
        squared_distances = tf.square(x - keypoints[:, 0]) + tf.square(y - keypoints[:, 1])
        squared_distances = tf.where(is_accepted, squared_distances, _PROPAGATION_RADIUS**2)
        candidate_flow = tf.gather(displacements, tf.argmin(squared_distances, axis=-1))
        is_near = tf.reduce_min(squared_distances, axis=-1) < _PROPAGATION_RADIUS**2
        is_better = 2 * _compute_mismatch(image1, image2, candidate_flow) + 0.1 < mismatch
        return tf.where((is_near & is_better)[..., None], candidate_flow, flow)

    def match_and_propagate() -> tf.Tensor:
        unmatched_mask = _compute_unmatched_mask(detached_flow, untrusted_mismatch)
        displacements, is_valid = _match_keypoints(image1, image2, keypoints, unmatched_mask)
        is_accepted = is_valid & is_unexplained
        return update_if_any(is_accepted, lambda: propagate_displacements(displacements, is_accepted))

    return update_if_any(is_unexplained, match_and_propagate)


def recover_small_objects(image1: tf.Tensor, image2: tf.Tensor, flow: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Replaces the flow of small objects that global matching has missed.

    Args:
        image1: Float32 [B, H, W, 3], standardized.
        image2: Float32 [B, H, W, 3], standardized.
        flow: Float32 [B, H/4, W/4, 2], in px.
        logits: Float32 [B, H/4, W/4, 2], the confidence and occlusion logits.

    Returns:
        Float32 [B, H/4, W/4, 2], in px.
    """
    gray1 = tf.stop_gradient(sampling.to_grayscale(image1))
    gray2 = tf.stop_gradient(sampling.to_grayscale(image2))

    def process_pair(index: tf.Tensor, _: object) -> tuple[tuple[()], list[tf.Tensor]]:
        return (), [_recover_in_pair(gray1[index], gray2[index], flow[index], logits[index, ..., 0])]

    _, (recovered_flow,) = unroll_or_scan(get_shape(flow)[0], process_pair, (), output_count=1)
    return tf.reshape(recovered_flow, get_shape(flow))
