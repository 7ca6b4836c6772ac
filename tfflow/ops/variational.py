"""The linearized equations of variational flow refinement between two grayscale images, and their Jacobi solver.

All tensors are channels-first. The images are [B, 2H, 2W], and the flow [2, B, H, W] has one vector for each 2x2 block,
in image pixels. Each block gives two data terms: its mean relative to the neighboring blocks, and its pixels relative
to that mean. Both are invariant to an additive change of brightness.
"""

from typing import NamedTuple

import tensorflow as tf

from tfflow.ops import channels_first
from tfflow.ops.channels_first import NEIGHBOR_OFFSETS
from tfflow.runtime.control_flow import unroll_or_loop
from tfflow.runtime.shapes import Size

_BLUR_WEIGHT = 0.1  # The weight of each of a pixel's four neighbors.
# At the fraction f, linear interpolation shifts typical image detail too little, by this times f(1 - f)(1 - 2f) px.
_INTERPOLATION_BIAS = 0.13
_JACOBI_MOMENTUM = 0.7

type _Components = list[tf.Tensor]  # The x and the y component of a vector field, each [B, H, W].


class Template(NamedTuple):
    """The first image and its derivatives, with the four pixels of each block along the first axis.

    Attributes:
        values: Float32 [4, B, H, W].
        gradients: Float32 [4, 2, B, H, W], the first derivatives along x and y.
        curvatures: Float32 [4, 2, B, H, W], the second derivatives along x and y.
    """

    values: tf.Tensor
    gradients: tf.Tensor
    curvatures: tf.Tensor


class DataTerm(NamedTuple):
    """The normal equations `structure_tensor @ increment = rhs` for a flow increment in image pixels.

    Attributes:
        structure_tensor: Float32 [3, B, H, W], the entries xx, yy and xy.
        rhs: Float32 [2, B, H, W], the right-hand side.
        squared_residual: Float32 [B, H, W], the value of the term at a zero increment.
    """

    structure_tensor: tf.Tensor
    rhs: tf.Tensor
    squared_residual: tf.Tensor


def blur_image(image: tf.Tensor) -> tf.Tensor:
    """Blurs a float32 grayscale `image` [B, 2H, 2W] with a five-point stencil, which precedes any comparison."""
    center_term = (1 - 4 * _BLUR_WEIGHT) * image
    return center_term + _BLUR_WEIGHT * tf.add_n(channels_first.gather_neighbors(image, NEIGHBOR_OFFSETS))


def make_template(image1: tf.Tensor) -> Template:
    """Computes the template of the first image, float32 [B, 2H, 2W] from `blur_image`."""
    far_offsets = tuple((2 * dx, 2 * dy) for dx, dy in NEIGHBOR_OFFSETS)
    neighbors = channels_first.gather_neighbors(image1, NEIGHBOR_OFFSETS + far_offsets)
    left, right, top, bottom, far_left, far_right, far_top, far_bottom = neighbors
    # Fourth-order central differences.
    gradient_x = (right - left) * (8 / 12) - (far_right - far_left) * (1 / 12)
    gradient_y = (bottom - top) * (8 / 12) - (far_bottom - far_top) * (1 / 12)
    curvature_x = left + right - 2 * image1
    curvature_y = top + bottom - 2 * image1
    gradients = tf.stack([gradient_x, gradient_y])
    curvatures = tf.stack([curvature_x, curvature_y])
    return Template(
        values=channels_first.space_to_depth(image1),
        gradients=channels_first.space_to_depth(gradients),
        curvatures=channels_first.space_to_depth(curvatures),
    )


def _gather_target_patches(image2: tf.Tensor, integer_flow: tf.Tensor) -> tf.Tensor:
    """Gathers the 3x3 pixels [3, 3, B, H, W] from which each displaced 2x2 block is interpolated."""
    height, width = channels_first.get_size(image2)
    block_x, block_y = channels_first.compute_target_coords(integer_flow / 2)
    # The top left corner of each patch, in the image with 1 px of padding.
    left = tf.minimum(2 * block_x + 1, tf.cast(width - 1, tf.float32))
    top = tf.minimum(2 * block_y + 1, tf.cast(height - 1, tf.float32))
    padded_image = channels_first.pad_edge(image2, pad_x=1, pad_y=1)
    steps = tf.constant([0, 1, 2], tf.int64)
    patch_offsets = tf.reshape(steps[:, None] * tf.cast(width + 2, tf.int64) + steps, [3, 3, 1, 1, 1])
    corner_indices = channels_first.compute_flat_indices(left, top, channels_first.get_size(padded_image))
    return channels_first.gather_pixels(padded_image, corner_indices + patch_offsets)


def compute_residuals(template: Template, image2: tf.Tensor, flow: tf.Tensor) -> tf.Tensor:
    """Computes the first image minus the warped second image.

    The first image is blurred as much as the bilinear interpolation blurs the second.

    Args:
        template: The template of the first image.
        image2: Float32 [B, 2H, 2W], from `blur_image`.
        flow: Float32 [2, B, H, W], in image pixels.

    Returns:
        Float32 [4, B, H, W], for the four pixels of each block.
    """
    integer_flow = tf.floor(flow)
    fraction = flow - integer_flow
    blur_variance = fraction * (1 - fraction)
    weight_x, weight_y = tf.unstack(fraction + _INTERPOLATION_BIAS * blur_variance * (1 - 2 * fraction))
    patches = _gather_target_patches(image2, integer_flow)
    rows = patches[:2] + weight_y * (patches[1:] - patches[:2])
    warped_image2 = rows[:, :2] + weight_x * (rows[:, 1:] - rows[:, :2])
    blurred_image1 = template.values + tf.reduce_sum(template.curvatures * (blur_variance / 2), axis=1)
    return blurred_image1 - channels_first.concat_channels([warped_image2])


def _split_frequency_bands(block_values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Splits [4, ...] into the block mean relative to its neighbors [1, ...] and the pixels relative to it [4, ...]."""
    mean = tf.reduce_mean(block_values, axis=0)
    coarse_band = 2 * mean - tf.add_n(channels_first.gather_neighbors(mean, NEIGHBOR_OFFSETS)) / 2
    return coarse_band[None], block_values - mean


def _compute_data_term(gradients: tf.Tensor, residuals: tf.Tensor) -> DataTerm:
    gradient_x, gradient_y = tf.unstack(gradients, axis=1)
    xx = tf.reduce_sum(gradient_x * gradient_x, axis=0)
    yy = tf.reduce_sum(gradient_y * gradient_y, axis=0)
    xy = tf.reduce_sum(gradient_x * gradient_y, axis=0)
    rhs_x = tf.reduce_sum(gradient_x * residuals, axis=0)
    rhs_y = tf.reduce_sum(gradient_y * residuals, axis=0)
    squared_residual = tf.reduce_sum(residuals * residuals, axis=0)
    return DataTerm(tf.stack([xx, yy, xy]), tf.stack([rhs_x, rhs_y]), squared_residual)


def compute_data_terms(template: Template, residuals: tf.Tensor) -> list[DataTerm]:
    """Computes the two data terms of each block.

    Args:
        template: The template of the first image.
        residuals: Float32 [4, B, H, W], from `compute_residuals`.

    Returns:
        The term of the block mean, and the term of the differences within the block.
    """
    coarse_gradients, fine_gradients = _split_frequency_bands(template.gradients)
    coarse_residuals, fine_residuals = _split_frequency_bands(residuals)
    return [_compute_data_term(coarse_gradients, coarse_residuals), _compute_data_term(fine_gradients, fine_residuals)]


def _make_neighbor_weights(smoothness_weights: tf.Tensor, size: Size) -> list[tf.Tensor]:
    """Returns each block's smoothness weight [B, H, W] toward each of `NEIGHBOR_OFFSETS`, with 0 at the border."""
    height, width = size
    horizontal, vertical = tf.unstack(smoothness_weights)
    horizontal = channels_first.crop_to_size(horizontal, (height, width - 1))
    vertical = channels_first.crop_to_size(vertical, (height - 1, width))
    return [
        tf.pad(horizontal, [[0, 0], [0, 0], [1, 0]]),
        tf.pad(horizontal, [[0, 0], [0, 0], [0, 1]]),
        tf.pad(vertical, [[0, 0], [1, 0], [0, 0]]),
        tf.pad(vertical, [[0, 0], [0, 1], [0, 0]]),
    ]


def _add_smoothness_rhs(rhs: tf.Tensor, flow_component: tf.Tensor, neighbor_weights: list[tf.Tensor]) -> tf.Tensor:
    """Adds to one component of `rhs` the weighted differences between the current flow and its neighbors."""
    neighbors = channels_first.gather_neighbors(flow_component, NEIGHBOR_OFFSETS)
    terms = [weight * (neighbor - flow_component) for weight, neighbor in zip(neighbor_weights, neighbors, strict=True)]
    return tf.add_n([rhs, *terms])


def solve_flow_increment(
    flow: tf.Tensor,
    *,
    structure_tensor: tf.Tensor,
    rhs: tf.Tensor,
    damping: tf.Tensor,
    smoothness_weights: tf.Tensor,
    iteration_count: int,
) -> tf.Tensor:
    """Minimizes the sum of a data term, a damping term and a smoothness term, by Jacobi iterations with momentum.

    Args:
        flow: Float32 [2, B, H, W], in image pixels.
        structure_tensor: Float32 [3, B, H, W], as in `DataTerm`.
        rhs: Float32 [2, B, H, W], as in `DataTerm`.
        damping: Float32 [B, H, W], the weight of the squared length of the increment.
        smoothness_weights: Float32 [2, B, H, W], the weights of the squared differences between the updated flow and
            its right and bottom neighbors.
        iteration_count: The number of iterations, at least 1.

    Returns:
        The increment to add to `flow`, float32 [2, B, H, W] in image pixels.
    """
    size = channels_first.get_size(flow)
    neighbor_weights = _make_neighbor_weights(smoothness_weights, size)

    # The inverse of each block's 2x2 matrix, scaled by 1 + momentum.
    xx, yy, xy = tf.unstack(structure_tensor)
    diagonal_weight = tf.add_n(neighbor_weights) + damping
    xx = xx + diagonal_weight
    yy = yy + diagonal_weight
    scale = (1 + _JACOBI_MOMENTUM) / (xx * yy - xy * xy)
    inverse_xx = yy * scale
    inverse_yy = xx * scale
    inverse_xy = -xy * scale

    data_rhs_x, data_rhs_y = tf.unstack(rhs)
    flow_x, flow_y = tf.unstack(flow)
    rhs_x = _add_smoothness_rhs(data_rhs_x, flow_x, neighbor_weights)
    rhs_y = _add_smoothness_rhs(data_rhs_y, flow_y, neighbor_weights)

    def add_neighbor_increments(rhs_component: tf.Tensor, increment_component: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(increment_component, [[0, 0], [1, 1], [1, 1]])
        corners = tuple((1 + dx, 1 + dy) for dx, dy in NEIGHBOR_OFFSETS)
        neighbors = channels_first.slice_windows(padded, corners, size)
        terms = [weight * neighbor for weight, neighbor in zip(neighbor_weights, neighbors, strict=True)]
        return tf.add_n([rhs_component, *terms])

    def run_jacobi_iteration(state: tuple[_Components, _Components]) -> tuple[_Components, _Components]:
        increment, previous_increment = state
        total_x = add_neighbor_increments(rhs_x, increment[0])
        total_y = add_neighbor_increments(rhs_y, increment[1])
        next_x = inverse_xx * total_x + inverse_xy * total_y - _JACOBI_MOMENTUM * previous_increment[0]
        next_y = inverse_xy * total_x + inverse_yy * total_y - _JACOBI_MOMENTUM * previous_increment[1]
        return [next_x, next_y], increment

    # The first iteration starts from zero, and has no momentum.
    first_increment = [
        (inverse_xx * rhs_x + inverse_xy * rhs_y) / (1 + _JACOBI_MOMENTUM),
        (inverse_xy * rhs_x + inverse_yy * rhs_y) / (1 + _JACOBI_MOMENTUM),
    ]
    zeros = tf.zeros_like(rhs_x)
    final_increment, _ = unroll_or_loop(iteration_count - 1, run_jacobi_iteration, (first_increment, [zeros, zeros]))
    return tf.stack(final_increment)
