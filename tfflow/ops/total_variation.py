"""Variational refinement at full resolution with fixed weights, which corrects the sub-pixel error of a flow.

It minimizes a robust gradient-constancy term plus edge-weighted total variation. Every field has one channel and the
shape float32 [B, H, W], on which stencils run fastest.
"""

from typing import NamedTuple

import tensorflow as tf

from tfflow.ops.sampling import warp_backward
from tfflow.runtime.control_flow import unroll_or_loop

_BLUR_WEIGHT = 0.12  # of each of a pixel's four neighbors, in the blur that precedes the comparison
_CURVATURE_NOISE = 0.04  # in image standard deviations; a weaker curvature barely constrains the flow
_DATA_EPSILON = 0.25  # residual in px above which the data term grows linearly
_SMOOTHNESS_EPSILON = 0.05  # flow difference in px above which the smoothness term grows linearly
_EDGE_SENSITIVITY = 2.0  # how much an intensity difference lowers the smoothness weight across it
_DAMPING = 0.02  # penalty on the flow increment, which keeps the system nonsingular
_MOMENTUM = 0.8
_MAX_INCREMENT = 1.0  # px per warp, along each axis
_BORDER_PADDING = ((0, 0), (1, 1), (1, 1))


class _Neighbors(NamedTuple):
    """One value [B, H, W] for each of a pixel's four neighbors."""

    left: tf.Tensor
    right: tf.Tensor
    up: tf.Tensor
    down: tf.Tensor


class _LinearSystem(NamedTuple):
    """At each pixel: increment = inverse @ (rhs + the sum of the neighbors' increments times smoothness_weights)."""

    inverse: tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # xx, xy, yy
    rhs: tuple[tf.Tensor, tf.Tensor]
    smoothness_weights: _Neighbors


def _gather_neighbors(field: tf.Tensor) -> _Neighbors:
    """Returns each pixel's four neighbors, with the border replicated."""
    return _Neighbors(
        left=tf.concat([field[:, :, :1], field[:, :, :-1]], axis=2),
        right=tf.concat([field[:, :, 1:], field[:, :, -1:]], axis=2),
        up=tf.concat([field[:, :1], field[:, :-1]], axis=1),
        down=tf.concat([field[:, 1:], field[:, -1:]], axis=1),
    )


def _compute_gradient(field: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    neighbors = _gather_neighbors(field)
    return (neighbors.right - neighbors.left) / 2, (neighbors.down - neighbors.up) / 2


def _blur_image(image: tf.Tensor) -> tf.Tensor:
    return (1 - 4 * _BLUR_WEIGHT) * image + _BLUR_WEIGHT * tf.add_n(list(_gather_neighbors(image)))


def _compute_constraint_terms(dx: tf.Tensor, dy: tf.Tensor, dt: tf.Tensor) -> list[tf.Tensor]:
    """Computes xx, xy, yy, xt and yt of the normal equations of `dx * u + dy * v + dt = 0`, scaled to px of motion."""
    contrast = dx * dx + dy * dy + _CURVATURE_NOISE**2
    weight = tf.math.rsqrt(contrast * (dt * dt + _DATA_EPSILON**2 * contrast))
    return [weight * dx * dx, weight * dx * dy, weight * dy * dy, weight * dx * dt, weight * dy * dt]


def _compute_data_terms(image1: tf.Tensor, warped_image2: tf.Tensor) -> list[tf.Tensor]:
    """Computes xx, xy, yy, xt and yt of the normal equations, summed over both components of the image gradient."""
    dx, dy = _compute_gradient((image1 + warped_image2) / 2)
    dxx, dxy = _compute_gradient(dx)
    _, dyy = _compute_gradient(dy)
    dxt, dyt = _compute_gradient(warped_image2 - image1)
    x_terms = _compute_constraint_terms(dxx, dxy, dxt)
    y_terms = _compute_constraint_terms(dxy, dyy, dyt)
    return [x_term + y_term for x_term, y_term in zip(x_terms, y_terms, strict=True)]


def _compute_smoothness_weights(image1: tf.Tensor, u: tf.Tensor, v: tf.Tensor) -> _Neighbors:
    """Computes the weight between each pixel and its neighbors, which is lower across image and flow edges."""

    def compute_weight(image_neighbor: tf.Tensor, u_neighbor: tf.Tensor, v_neighbor: tf.Tensor) -> tf.Tensor:
        squared_difference = tf.square(u_neighbor - u) + tf.square(v_neighbor - v)
        flow_weight = tf.math.rsqrt(squared_difference + _SMOOTHNESS_EPSILON**2)
        return flow_weight / (1 + _EDGE_SENSITIVITY * tf.abs(image_neighbor - image1))

    image_neighbors = _gather_neighbors(image1)
    u_neighbors = _gather_neighbors(u)
    v_neighbors = _gather_neighbors(v)
    horizontal = compute_weight(image_neighbors.right, u_neighbors.right, v_neighbors.right)[:, :, :-1]
    vertical = compute_weight(image_neighbors.down, u_neighbors.down, v_neighbors.down)[:, :-1]
    return _Neighbors(
        left=tf.pad(horizontal, [[0, 0], [0, 0], [1, 0]]),
        right=tf.pad(horizontal, [[0, 0], [0, 0], [0, 1]]),
        up=tf.pad(vertical, [[0, 0], [1, 0], [0, 0]]),
        down=tf.pad(vertical, [[0, 0], [0, 1], [0, 0]]),
    )


def _compute_weighted_laplacian(field: tf.Tensor, weights: _Neighbors) -> tf.Tensor:
    neighbors = _gather_neighbors(field)
    return tf.add_n([weight * (neighbor - field) for weight, neighbor in zip(weights, neighbors, strict=True)])


def _build_linear_system(
    image1: tf.Tensor, image2: tf.Tensor, visibility: tf.Tensor, u: tf.Tensor, v: tf.Tensor
) -> _LinearSystem:
    """Linearizes the energy around the flow (`u`, `v`), which gives the equations of its increment."""
    warped_image2 = warp_backward(image2, tf.stack([u, v], axis=-1))
    xx, xy, yy, xt, yt = (visibility * term for term in _compute_data_terms(image1, warped_image2))
    smoothness_weights = _compute_smoothness_weights(image1, u, v)
    diagonal = tf.add_n(list(smoothness_weights)) + _DAMPING
    xx += diagonal
    yy += diagonal
    determinant = xx * yy - xy * xy
    u_laplacian = _compute_weighted_laplacian(u, smoothness_weights)
    v_laplacian = _compute_weighted_laplacian(v, smoothness_weights)
    return _LinearSystem(
        inverse=(yy / determinant, -xy / determinant, xx / determinant),
        rhs=(u_laplacian - xt, v_laplacian - yt),
        smoothness_weights=smoothness_weights,
    )


def _solve_linear_system(system: _LinearSystem, *, iteration_count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Runs Jacobi iterations with momentum. The iterates keep a zero border, so that neighbors are plain slices."""
    xx, xy, yy = system.inverse
    weights = system.smoothness_weights

    def add_neighbors(rhs: tf.Tensor, padded: tf.Tensor) -> tf.Tensor:
        return (
            rhs
            + weights.left * padded[:, 1:-1, :-2]
            + weights.right * padded[:, 1:-1, 2:]
            + weights.up * padded[:, :-2, 1:-1]
            + weights.down * padded[:, 2:, 1:-1]
        )

    def apply_momentum(solution: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
        return tf.pad((1 + _MOMENTUM) * solution - _MOMENTUM * previous[:, 1:-1, 1:-1], _BORDER_PADDING)

    def run_iteration(state: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        u, v, previous_u, previous_v = state
        u_rhs = add_neighbors(system.rhs[0], u)
        v_rhs = add_neighbors(system.rhs[1], v)
        u_solution = xx * u_rhs + xy * v_rhs
        v_solution = xy * u_rhs + yy * v_rhs
        return apply_momentum(u_solution, previous_u), apply_momentum(v_solution, previous_v), u, v

    zeros = tf.pad(0 * xx, _BORDER_PADDING)  # a model converter would store `tf.zeros` as a constant of this size
    u, v, _, _ = unroll_or_loop(iteration_count, run_iteration, (zeros,) * 4)
    return u[:, 1:-1, 1:-1], v[:, 1:-1, 1:-1]


def refine_flow(
    image1: tf.Tensor,
    image2: tf.Tensor,
    flow: tf.Tensor,
    visibility: tf.Tensor,
    *,
    warp_count: int,
    iteration_count: int,
) -> tf.Tensor:
    """Refines a flow by repeated warping and linearization.

    Args:
        image1: Float32 [B, H, W], grayscale with a standard deviation of about 1.
        image2: Float32 [B, H, W], likewise.
        flow: Float32 [B, H, W, 2], in px.
        visibility: Float32 [B, H, W] in 0..1, the weight of the data term.
        warp_count: The number of linearizations. Each changes a vector by at most 1 px along each axis.
        iteration_count: The number of solver iterations per warp.

    Returns:
        Float32 [B, H, W, 2], in px.
    """
    image1 = _blur_image(image1)
    image2 = _blur_image(image2)

    def update_flow(components: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        system = _build_linear_system(image1, image2, visibility, *components)
        increments = _solve_linear_system(system, iteration_count=iteration_count)
        return tuple(
            component + tf.clip_by_value(increment, -_MAX_INCREMENT, _MAX_INCREMENT)
            for component, increment in zip(components, increments, strict=True)
        )

    return tf.stack(unroll_or_loop(warp_count, update_flow, tuple(tf.unstack(flow, axis=-1))), axis=-1)
