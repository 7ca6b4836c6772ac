"""Per-image normalization of images [B, H, W, C] of any dtype and value range."""

import tensorflow as tf

from tfflow.runtime.shapes import Dim, get_shape

# Added to the variance, so that a constant image stays at 0: a fraction of the mean, squared, and an absolute term.
_RELATIVE_STD_FLOOR = 1e-3
_VARIANCE_EPSILON = 1e-12

# The inlier range is estimated from a grid of _SAMPLE_SIZE x _SAMPLE_SIZE pixels. At each end of the range it tolerates
# _OUTLIER_COUNT arbitrary samples, and _SENTINEL_COUNT values, such as no-data values, that fill any area.
_SAMPLE_SIZE = 64
_OUTLIER_COUNT = 16
_SENTINEL_COUNT = 2

# The distance from the inlier range, in multiples of its span, beyond which a value is an outlier. No 8-bit image
# exceeds the first. The second applies to a single value that fills an area, which has no texture to lose.
_OUTLIER_DISTANCE = 256.0
_SENTINEL_DISTANCE = 32.0

_OVERFLOW_SCALE = 256.0  # Values are divided by this, so that no difference between them overflows.
_MAX_SCALED_SPAN = 3e36  # Exceeds any difference of float32 values after that division.
_MIN_HALF_RANGE = 1e-35  # An image with a smaller range counts as constant.
_RESCALED_HALF_RANGE = 128


def _compute_mean(image: tf.Tensor) -> tf.Tensor:
    """Computes the mean [B, 1, 1, 1] row by row, because one long sum would lose precision."""
    batch_size, height, width, channel_count = get_shape(image)
    row_means = tf.reduce_mean(tf.reshape(image, [batch_size, height, width * channel_count]), axis=2)
    return tf.reshape(tf.reduce_mean(row_means, axis=1), [batch_size, 1, 1, 1])


def standardize_image(image: tf.Tensor) -> tf.Tensor:
    """Shifts and scales each image to mean 0 and standard deviation 1. A constant image becomes 0.

    Args:
        image: Float32 [B, H, W, C], with values whose squares neither overflow nor underflow.

    Returns:
        Float32 [B, H, W, C].
    """
    mean = _compute_mean(image)
    centered = image - mean
    variance = _compute_mean(tf.square(centered))
    return centered * tf.math.rsqrt(variance + tf.square(_RELATIVE_STD_FLOOR * mean) + _VARIANCE_EPSILON)


def _make_sample_indices(size: Dim) -> tf.Tensor:
    """Returns the centers of _SAMPLE_SIZE equal intervals along an axis of `size` pixels."""
    return (2 * tf.range(_SAMPLE_SIZE) + 1) * size // (2 * _SAMPLE_SIZE)


def _find_upper_bound_candidates(samples: tf.Tensor, minimum: tf.Tensor, maximum: tf.Tensor) -> tf.Tensor:
    """Finds candidates [B, 1 + _SENTINEL_COUNT] for the upper end of the inlier range of `samples` [B, N].

    The first is `maximum`. Each further one is the _OUTLIER_COUNT-th largest sample below the previous one.
    """
    candidates = [maximum]
    for _ in range(_SENTINEL_COUNT):
        remaining_samples = tf.where(samples < candidates[-1], samples, minimum)
        candidates.append(tf.math.top_k(remaining_samples, k=_OUTLIER_COUNT).values[:, -1:])
    return tf.concat(candidates, axis=1)


def _estimate_inlier_range(samples: tf.Tensor, minimum: tf.Tensor, maximum: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Estimates the upper end and the span, each [B, 1], of the narrowest nonempty range between candidate bounds."""
    # The lower bounds are the upper bounds of the negated samples. Both go through one call, because a GPU runs the
    # top_k of each row on a single multiprocessor.
    candidates = _find_upper_bound_candidates(
        tf.concat([samples, -samples], axis=0),
        minimum=tf.concat([minimum, -maximum], axis=0),
        maximum=tf.concat([maximum, -minimum], axis=0),
    )
    upper_bounds, negated_lower_bounds = tf.split(candidates, 2)
    upper_bounds = upper_bounds[:, :, None]
    lower_bounds = -negated_lower_bounds[:, None]
    spans = tf.where(upper_bounds > lower_bounds, upper_bounds - lower_bounds, _MAX_SCALED_SPAN)
    min_span = tf.reduce_min(spans, axis=[1, 2], keepdims=True)
    upper_bound = tf.reduce_max(tf.where(spans <= min_span, upper_bounds, -_MAX_SCALED_SPAN), axis=[1, 2])
    return upper_bound[:, None], min_span[:, 0]


def _compute_clip_range(image: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes the minimum and the maximum [B, 1]. One that is an outlier is replaced by a bound near the inliers."""
    batch_size, height, width, channel_count = get_shape(image)
    values = tf.reshape(image, [batch_size, height * width * channel_count])
    sampled_rows = tf.gather(image, _make_sample_indices(height), axis=1)
    samples = tf.gather(sampled_rows, _make_sample_indices(width), axis=2)
    samples = tf.reshape(samples, [batch_size, _SAMPLE_SIZE**2 * channel_count]) / _OVERFLOW_SCALE
    minimum = tf.reduce_min(values, axis=1, keepdims=True) / _OVERFLOW_SCALE
    maximum = tf.reduce_max(values, axis=1, keepdims=True) / _OVERFLOW_SCALE
    inlier_maximum, span = _estimate_inlier_range(samples, minimum, maximum)
    inlier_minimum = inlier_maximum - span

    def is_outlier(extreme_value: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
        occurrence_count = tf.reduce_sum(tf.cast(samples == extreme_value, tf.float32), axis=1, keepdims=True)
        is_sentinel = occurrence_count >= _OUTLIER_COUNT
        return distance / tf.where(is_sentinel, _SENTINEL_DISTANCE, _OUTLIER_DISTANCE) > span

    clip_minimum = tf.where(is_outlier(minimum, inlier_minimum - minimum), inlier_minimum - span, minimum)
    clip_maximum = tf.where(is_outlier(maximum, maximum - inlier_maximum), inlier_maximum + span, maximum)
    return _OVERFLOW_SCALE * clip_minimum, _OVERFLOW_SCALE * clip_maximum


def normalize_image(image: tf.Tensor) -> tf.Tensor:
    """Clips outliers, which would leave the other values without contrast, and then standardizes each image.

    Args:
        image: [B, H, W, C], of any real dtype and with any finite values.

    Returns:
        Float32 [B, H, W, C], with mean 0 and standard deviation 1. A constant image becomes 0.
    """
    image = tf.cast(image, tf.float32)
    minimum, maximum = _compute_clip_range(tf.stop_gradient(image))
    minimum = minimum[:, :, None, None]
    maximum = maximum[:, :, None, None]
    half_range = maximum / 2 - minimum / 2
    gain = tf.where(half_range > _MIN_HALF_RANGE, _RESCALED_HALF_RANGE / tf.maximum(half_range, _MIN_HALF_RANGE), 0.0)
    clipped = tf.minimum(tf.maximum(image, minimum), maximum)
    return standardize_image(clipped * gain - minimum * gain)
