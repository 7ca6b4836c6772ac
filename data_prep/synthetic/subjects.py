"""Subjects that move like people and animals: a torso with kinematic chains of tapered limbs."""

import dataclasses

import cv2
import numpy as np

from data_prep.synthetic import shapes
from data_prep.synthetic.layers import Layer, LayerFactory, sample_homography
from data_prep.synthetic.random_utils import make_rotation_matrix, sample_log_uniform

_CAPSULE_VERTEX_COUNT = 16  # on each end
_MIN_LIMB_RADIUS = 1.3  # px
_MAX_DEFORMATION_STD = 4.0  # px
_BLOB_TORSO_PROBABILITY = 0.35
_DOWNWARD_LIMB_PROBABILITY = 0.55
_EXTREMITY_PROBABILITY = 0.45  # that a chain ends in a wider part, like a head, hand or shoe
_SHARED_COLOR_PROBABILITY = 0.65  # per part, of having the torso's mean color


def _make_capsule(start: np.ndarray, end: np.ndarray, *, start_radius: float, end_radius: float) -> np.ndarray:
    """Returns the vertices [N, 2] of the convex hull of two circles."""
    angles = np.linspace(0, 2 * np.pi, _CAPSULE_VERTEX_COUNT, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    points = np.concatenate([start + start_radius * circle, end + end_radius * circle])
    return cv2.convexHull(points.astype(np.float32))[:, 0].astype(float)


def _sample_joint_motion(rng: np.random.Generator, joint: np.ndarray, *, angle: float, joint_std: float) -> np.ndarray:
    """Samples a homography [3, 3] that rotates about `joint` and foreshortens the limb that points along `angle`."""
    axes = make_rotation_matrix(angle)
    stretch = np.diag(np.exp(rng.normal(0, (joint_std / 3, joint_std / 8))))
    linear = make_rotation_matrix(rng.normal(0, joint_std)) @ axes @ stretch @ axes.T
    homography = np.eye(3)
    homography[:2, :2] = linear
    homography[:2, 2] = joint - linear @ joint
    return homography


def _make_limb(
    factory: LayerFactory,
    joint: np.ndarray,
    homography: np.ndarray,
    *,
    length: float,
    radius: float,
    joint_std: float,
    contrast: float,
) -> list[Layer]:
    """Makes one to three segments from `joint`. Each inherits its parent's motion; the first, `homography`."""
    rng = factory.rng
    points_down = rng.random() < _DOWNWARD_LIMB_PROBABILITY
    angle = rng.normal(np.pi / 2, 0.6) if points_down else rng.uniform(0, 2 * np.pi)
    layers = []
    for _ in range(rng.integers(1, 4)):
        end = joint + make_rotation_matrix(angle)[:, 0] * length * rng.uniform(0.35, 0.9)
        end_radius = max(radius * rng.uniform(0.5, 1.05), _MIN_LIMB_RADIUS)
        homography = homography @ _sample_joint_motion(rng, joint, angle=angle, joint_std=joint_std)
        vertices = _make_capsule(joint, end, start_radius=radius, end_radius=end_radius)
        layers += factory.make_polygon(vertices, homography, contrast=contrast)
        joint = end
        radius = end_radius
        angle += rng.normal(0, 0.6)
    if rng.random() < _EXTREMITY_PROBABILITY:
        homography = homography @ _sample_joint_motion(rng, joint, angle=angle, joint_std=joint_std)
        vertices = shapes.sample_blob(rng, radius=radius * rng.uniform(1.3, 2.2) + length * rng.uniform(0, 0.2))
        layers += factory.make_polygon(vertices + joint, homography)
    return layers


def _shade_as_volume(layer: Layer, light: np.ndarray) -> None:
    """Shades `layer` in place as a rounded body. `light` [2] is the log gain of surfaces facing right and down."""
    distance = cv2.distanceTransform((layer.alpha > 0.5).astype(np.uint8), cv2.DIST_L2, 3)
    max_distance = float(np.clip(distance.max(), 1, max(layer.size)))
    slope = 1 - np.minimum(distance / max_distance, 1)
    normal_y, normal_x = np.gradient(cv2.blur(-distance, (5, 5)))
    log_gain = slope * np.clip(normal_x * light[0] + normal_y * light[1], -1, 1)
    layer.rgb[:] *= np.exp(log_gain)[..., None]


def make_subject(
    factory: LayerFactory, center: np.ndarray, translation: np.ndarray, *, radius: float, joint_std: float
) -> list[Layer]:
    """Makes a shaded torso with limbs, whose appearance changes with its pose.

    Args:
        factory: The scene's layer factory.
        center: Position [2] of the torso in px.
        translation: Motion [2] of the torso in px.
        radius: Approximate half length of the torso in px.
        joint_std: Standard deviation of each joint's rotation between the images, in radians.

    Returns:
        A layer for each part that is in view.
    """
    rng = factory.rng
    homography = sample_homography(rng, center, translation, radius=radius, strain=joint_std * rng.uniform(0.05, 0.4))
    contrast = factory.sample_contrast()
    torso_angle = rng.choice([0, np.pi / 2]) + rng.normal(0, 0.35)
    half_axis = make_rotation_matrix(torso_angle)[:, 0] * radius * rng.uniform(0.3, 0.8)
    torso_radius = radius * rng.uniform(0.2, 0.55)
    if rng.random() < _BLOB_TORSO_PROBABILITY:
        vertices = shapes.sample_blob(rng, radius=radius) + center
    else:
        end_radius = torso_radius * rng.uniform(0.6, 1.2)
        vertices = _make_capsule(
            center - half_axis, center + half_axis, start_radius=torso_radius, end_radius=end_radius
        )
    layers = factory.make_polygon(vertices, homography, contrast=contrast)
    for _ in range(rng.integers(2, 8)):
        limb = _make_limb(
            factory,
            center + half_axis * rng.uniform(-1.15, 1.15),
            homography,
            length=radius,
            radius=max(torso_radius * sample_log_uniform(rng, 0.12, 0.7), _MIN_LIMB_RADIUS),
            joint_std=joint_std * rng.uniform(0.3, 1.3),
            contrast=contrast,
        )
        layers = limb + layers if rng.random() < 0.5 else layers + limb
    if not layers:
        return []

    mean_color = layers[0].compute_mean_color()
    light = rng.normal(0, 0.35, 2)
    for layer in layers:
        if rng.random() < _SHARED_COLOR_PROBABILITY:
            layer.rgb[:] += mean_color - layer.compute_mean_color()
        _shade_as_volume(layer, light)
    deformation_std = min(joint_std * radius * rng.uniform(0, 0.15), _MAX_DEFORMATION_STD)
    relighting_std = joint_std * rng.uniform(0, 0.7)
    return [
        dataclasses.replace(
            layer,
            deformation_std=deformation_std,
            deformation_persistence=rng.uniform(0, 0.5),
            relighting_std=relighting_std,
        )
        for layer in layers
    ]
