"""Sparse attention, which averages the flow vectors within each small or thin moving object.

Where an untextured rod crosses a background edge, the crossing slides along the rod, and so does the best match. These
errors vary along the rod, over distances beyond the U-Net's receptive field, and mostly cancel in a mean.

Flows are channels-first [2, B, h, w], in feature-map pixels. The constants named `_DEFAULT_*` give the behavior for a
prediction of 0.
"""

import tensorflow as tf

from tfflow.models.pyramid.channel_layout import split_named_channels
from tfflow.ops import channels_first, top_k
from tfflow.ops.sampling import Offsets
from tfflow.runtime.shapes import get_shape

PREDICTION_LAYOUT = {"gate": 1, "key_bias": 1, "spatial_precision": 1, "motion_precision": 1, "embedding": 4}

_PREDICTION_GAIN = 5.0  # Speeds up the learning of the predictions.
_MAX_LOG_FACTOR = 5.0
_SELECTED_PIXELS_PER_SIDE = 5.0  # See `top_k.select_top_k`.
_CONTRAST_OFFSETS = ((4, 0), (0, 4), (3, 3), (3, -3))
_SATURATING_CONTRAST = 0.5  # The motion contrast, in squared pixels, from which a pixel participates fully.
_MIN_PARTICIPATION = 1e-6
_CONTRAST_EPSILON = 0.01

_DEFAULT_SPATIAL_SIGMA = 9.0
# The logits that a key loses if its squared flow difference equals the query's motion contrast.
_DEFAULT_PERPENDICULAR_PENALTY = 5.0
_DEFAULT_ISOTROPIC_PENALTY = 0.4
_MAX_STEP_FRACTION = 1.2  # Of the way to the attention mean. A gate of 0 takes half of it.


def compute_motion_contrast(flow: tf.Tensor, offsets: Offsets, valid: tf.Tensor | None = None) -> tf.Tensor:
    """Computes how much the flow on two opposite sides of each pixel differs from its flow in the same direction.

    The contrast is positive on a small or thin object, and at most 0 for affine motion or at a single motion boundary.

    Args:
        flow: Float32 [2, B, h, w].
        offsets: The offsets (dx, dy) to compare along. Each is taken with both signs.
        valid: Float32 [B, h, w] of 0 and 1, or None. An offset counts only if both of its ends are valid.

    Returns:
        Float32 [B, h, w], the maximum over `offsets`, in squared units of `flow`.
    """
    signed_offsets = tuple((sign * dx, sign * dy) for dx, dy in offsets for sign in (1, -1))
    differences = [neighbor - flow for neighbor in channels_first.gather_neighbors(flow, signed_offsets)]
    if valid is not None:
        masks = channels_first.gather_neighbors(valid, signed_offsets)
        differences = [difference * mask for difference, mask in zip(differences, masks, strict=True)]
    opposite_pairs = zip(differences[::2], differences[1::2], strict=True)
    dot_products = [tf.reduce_sum(forward * backward, axis=0) for forward, backward in opposite_pairs]
    return tf.reduce_max(tf.stack(dot_products), axis=0)


def _gather_selected(tensor: tf.Tensor, flat_indices: tf.Tensor) -> tf.Tensor:
    """Gathers from `tensor` [C, B, h, w] at `flat_indices` [B, K], to [B, K, C]."""
    flat_tensor = tf.reshape(tensor, [tensor.shape[0], -1])
    return tf.transpose(tf.gather(flat_tensor, flat_indices, axis=1), [1, 2, 0])


def _to_bounded_factor(logits: tf.Tensor) -> tf.Tensor:
    return tf.exp(_MAX_LOG_FACTOR * tf.tanh(logits / _MAX_LOG_FACTOR))


def _compute_pairwise_distances(coords: tf.Tensor, vectors: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes the squared spatial distances and the motion distances [B, K, K] from `coords` and `vectors` [B, K, 2].

    A flow difference along the line between two pixels counts little, because it is the error to be corrected.
    """
    components = tf.unstack(tf.concat([coords, vectors], axis=-1), axis=-1)
    dx, dy, du, dv = (component[:, None] - component[..., None] for component in components)
    squared_distances = dx * dx + dy * dy
    perpendicular_term = _DEFAULT_PERPENDICULAR_PENALTY * tf.square(du * dy - dv * dx) / (squared_distances + 1)
    isotropic_term = _DEFAULT_ISOTROPIC_PENALTY * (du * du + dv * dv)
    return squared_distances, perpendicular_term + isotropic_term


def apply_sparse_attention(flow: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
    """Moves the vectors of highest motion contrast toward a weighted mean of the nearby, similar ones among them.

    Args:
        flow: Float32 [2, B, h, w].
        predictions: Float32 [C, B, h, w], the update block's outputs in the order of `PREDICTION_LAYOUT`.

    Returns:
        The updated flow, float32 [2, B, h, w].
    """
    contrast_map = tf.nn.relu(compute_motion_contrast(tf.stop_gradient(flow), _CONTRAST_OFFSETS))
    contrast, flat_indices, coords = top_k.select_top_k(contrast_map, count_per_side=_SELECTED_PIXELS_PER_SIDE)
    # Participation falls to 0 at the last selected pixel, so the result hardly depends on how a tie is broken.
    participation = (contrast - contrast[:, -1:]) / _SATURATING_CONTRAST
    participation = tf.clip_by_value(participation, _MIN_PARTICIPATION, 1.0)[..., None]
    vectors = _gather_selected(flow, flat_indices)
    selected = _PREDICTION_GAIN * _gather_selected(predictions, flat_indices)
    parameters = split_named_channels(selected, PREDICTION_LAYOUT, axis=-1)

    # The negative squared distance between embeddings, without the query's norm, which cancels in the softmax.
    embedding = parameters["embedding"]
    squared_norms = tf.reduce_sum(embedding * embedding, axis=-1, keepdims=True)
    key_bias = parameters["key_bias"] + (tf.math.log(participation) - squared_norms)
    logits = tf.matmul(2 * embedding, embedding, transpose_b=True) + tf.transpose(key_bias, [0, 2, 1])

    squared_distances, motion_distances = _compute_pairwise_distances(coords, tf.stop_gradient(vectors))
    spatial_precision = _to_bounded_factor(parameters["spatial_precision"]) / (2 * _DEFAULT_SPATIAL_SIGMA**2)
    motion_precision = _to_bounded_factor(parameters["motion_precision"]) / (contrast[..., None] + _CONTRAST_EPSILON)
    logits -= squared_distances * spatial_precision + motion_distances * motion_precision

    mean_vectors = tf.matmul(tf.nn.softmax(logits), vectors)
    step_fraction = _MAX_STEP_FRACTION * participation * tf.sigmoid(parameters["gate"])
    deltas = (mean_vectors - vectors) * step_fraction
    return flow + top_k.scatter_to_dense(deltas, flat_indices, get_shape(flow)[1:])
