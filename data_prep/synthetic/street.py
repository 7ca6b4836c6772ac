"""Scenes from a camera that moves over a ground plane, past walls, fences, poles, trees and vehicles.

3D lengths are in meters, in the coordinates of the first view: x right, y down, z forward.
"""

import dataclasses

import cv2
import numpy as np

from data_prep.synthetic import shapes
from data_prep.synthetic.layers import Layer, LayerFactory
from data_prep.synthetic.random_utils import Size, sample_log_uniform, sample_smooth_noise

_CAMERA_HEIGHT = 1.6  # m above the ground
_ZERO_VELOCITY = np.zeros(3)
_MAX_FLIGHT_SPEED = 0.8  # m per frame
_FORWARD_DRIVING_PROBABILITY = 0.85
_GROUND_SHADOW_PROBABILITY = 0.4
_GROUND_SHADOW_FORESHORTENING = 4
_MAX_LANE_MARKING_WIDTH = 0.4  # m; narrower stripes are bright
_MIN_PANEL_DISTANCE = 0.3  # m from the camera to a panel's plane; a closer panel is seen edge-on
_MAX_APPROACH_FRACTION = 0.33  # of a vehicle's depth, per frame
_ROADSIDE_CLEARANCE = 0.8  # m


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Camera:
    """A moving pinhole camera. Point X of the first view is at `rotation @ X + translation` in the second.

    Attributes:
        intrinsics: [3, 3], in px.
        rotation: [3, 3].
        translation: [3], in m.
        min_ground_depth: Depth of the ground at the image's bottom row, in m.
    """

    intrinsics: np.ndarray
    rotation: np.ndarray
    translation: np.ndarray
    min_ground_depth: float

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Projects `points` [..., 3] in m to image 1, [..., 2] in px."""
        homogeneous = points @ self.intrinsics.T
        pixels: np.ndarray = homogeneous[..., :2] / homogeneous[..., 2:]
        return pixels

    def compute_homography(
        self, *, normal: np.ndarray, point: np.ndarray, velocity: np.ndarray = _ZERO_VELOCITY
    ) -> np.ndarray:
        """Returns the homography [3, 3] of the plane through `point` [3] that moves by `velocity` [3] m per frame."""
        parallax = np.outer(self.translation + velocity, normal) / (normal @ point)
        homography: np.ndarray = self.intrinsics @ (self.rotation + parallax) @ np.linalg.inv(self.intrinsics)
        return homography


def _make_static_camera(size: Size, *, focal_length: float, principal_x: float, horizon_y: float) -> _Camera:
    return _Camera(
        intrinsics=np.array([[focal_length, 0, principal_x], [0, focal_length, horizon_y], [0, 0, 1]]),
        rotation=np.eye(3),
        translation=np.zeros(3),
        min_ground_depth=focal_length * _CAMERA_HEIGHT / (size[0] - horizon_y),
    )


def _sample_flying_camera(rng: np.random.Generator, size: Size) -> _Camera:
    """Samples a wide-angle camera with six degrees of freedom, so that the flow is curved up to every border."""
    height, width = size
    focal_length = sample_log_uniform(rng, 0.4, 1.2) * width
    horizon_y = rng.uniform(0.05, 0.7) * height
    principal_x = rng.uniform(0.2, 0.8) * width
    camera = _make_static_camera(size, focal_length=focal_length, principal_x=principal_x, horizon_y=horizon_y)
    direction = rng.normal(0, (1, 0.4, 1))
    speed = min(camera.min_ground_depth * sample_log_uniform(rng, 0.02, 0.25), _MAX_FLIGHT_SPEED)
    translation = direction / np.linalg.norm(direction) * speed
    angle_std = sample_log_uniform(rng, 3, 28) / focal_length
    rotation, _ = cv2.Rodrigues(rng.normal(0, angle_std, 3))
    return dataclasses.replace(camera, rotation=rotation, translation=translation)


def _sample_driving_camera(rng: np.random.Generator, size: Size) -> _Camera:
    """Samples a camera on a car that is stopped, slow or fast, and mostly drives straight ahead."""
    height, width = size
    focal_length = rng.uniform(0.7, 1.5) * width
    horizon_y = rng.uniform(0.1, 0.55) * height
    principal_x = rng.uniform(-0.1, 1.1) * width
    camera = _make_static_camera(size, focal_length=focal_length, principal_x=principal_x, horizon_y=horizon_y)
    relative_speed = rng.choice([0, rng.uniform(0, 0.1), rng.uniform(0.08, 0.32)], p=[0.07, 0.18, 0.75])
    speed = camera.min_ground_depth * relative_speed
    heading = rng.normal(0, 0.05) if rng.random() < _FORWARD_DRIVING_PROBABILITY else rng.uniform(-np.pi, np.pi)
    translation = -speed * np.array([0.4 * np.sin(heading), rng.normal(0, 0.015), np.cos(heading)])
    yaw_std = rng.choice([0.004, 0.04], p=[0.65, 0.35])
    yaw = rng.normal(0, yaw_std)
    pitch = rng.normal(0, 0.004)
    roll = rng.normal(0, 0.004)
    rotation, _ = cv2.Rodrigues(np.array([pitch, yaw, roll]) * (speed > 0))
    return dataclasses.replace(camera, rotation=rotation, translation=translation)


def _make_sky(factory: LayerFactory, camera: _Camera) -> Layer:
    rng = factory.rng
    depth = rng.uniform(60, 400)
    sky = factory.make_plane(camera.compute_homography(normal=np.array([0.0, 0, 1]), point=np.array([0, 0, depth])))
    sky.rgb[:] += rng.choice([0, rng.uniform(0, 0.8)])
    return sky


def _draw_stripe(rng: np.random.Generator, ground: Layer, camera: _Camera) -> None:
    """Draws a stripe that runs toward the vanishing point on `ground`, in place."""
    left = rng.normal(0, 3.5)
    width = sample_log_uniform(rng, 0.08, 2.5)
    near = camera.min_ground_depth * rng.choice([0.5, rng.uniform(1, 3)])
    far = near * rng.choice([rng.uniform(1.1, 1.8), 40])
    corners = [(left, near), (left + width, near), (left + width, far), (left, far)]
    vertices = camera.project_points(np.array([(x, _CAMERA_HEIGHT, z) for x, z in corners])) - ground.origin
    brightness = rng.uniform(-0.1, 0.2) if width > _MAX_LANE_MARKING_WIDTH else 0.4
    ground.rgb[:] += shapes.rasterize_polygon(vertices, ground.size)[..., None] * brightness


def _draw_ground_shadows(rng: np.random.Generator, ground: Layer) -> None:
    """Darkens irregular, foreshortened patches of `ground` in place."""
    height, width = ground.size
    stretched_size = (height * _GROUND_SHADOW_FORESHORTENING, width)
    coarse_noise = sample_smooth_noise(rng, stretched_size, wavelength=sample_log_uniform(rng, 50, 300))
    fine_noise = sample_smooth_noise(rng, stretched_size, wavelength=14)
    noise = (coarse_noise + 0.3 * fine_noise)[::_GROUND_SHADOW_FORESHORTENING, :, None]
    ground.rgb[:] *= 1 - rng.uniform(0.3, 0.75) * np.clip(noise * 5 - 1, 0, 1)


def _make_ground(factory: LayerFactory, camera: _Camera) -> Layer:
    """Makes the plane below the horizon, with faint texture, stripes and shadows."""
    rng = factory.rng
    homography = camera.compute_homography(normal=np.array([0.0, 1, 0]), point=np.array([0, _CAMERA_HEIGHT, 0]))
    horizon_y = camera.intrinsics[1, 2]
    ground = factory.make_plane(homography, contrast=sample_log_uniform(rng, 0.005, 0.08), top=horizon_y + 2)
    for _ in range(rng.integers(0, 6)):
        _draw_stripe(rng, ground, camera)
    if rng.random() < _GROUND_SHADOW_PROBABILITY:
        _draw_ground_shadows(rng, ground)
    return ground


class _RoadsideObjectFactory:
    """Makes an object that stands on the ground at `position` ([3], in m)."""

    def __init__(self, factory: LayerFactory, camera: _Camera, position: np.ndarray) -> None:
        self._factory = factory
        self._rng = factory.rng
        self._camera = camera
        self._position = position
        self._lateral_axis = np.array([np.sign(position[0]), 0, 0])  # away from the road
        self._road_axis = np.array([self._rng.normal(0, 0.12), 0, 1])

    def make_random_object(self) -> list[Layer]:
        """Returns the layers of a wall, fence, pole, tree or vehicle."""
        probabilities = {
            self._make_wall: 0.17,
            self._make_fence: 0.1,
            self._make_pole: 0.16,
            self._make_tree: 0.22,
            self._make_vehicle: 0.35,
        }
        index = self._rng.choice(len(probabilities), p=list(probabilities.values()))
        make_object = list(probabilities)[index]
        return make_object()

    def _make_panel(self, base: np.ndarray, *, height: float, velocity: np.ndarray = _ZERO_VELOCITY) -> list[Layer]:
        """Makes a vertical quadrilateral, about `height` m high, whose bottom edge is the vector `base` [3]."""
        bottom_corners = np.array([self._position, self._position + base])
        normal = np.cross(bottom_corners[1] - bottom_corners[0], [0, 1, 0])
        if abs(normal @ self._position) < _MIN_PANEL_DISTANCE * np.linalg.norm(normal):
            return []
        top_corners = bottom_corners[::-1] - np.outer(self._rng.uniform(0.85, 1.15, 2), [0, height, 0])
        vertices = self._camera.project_points(np.concatenate([bottom_corners, top_corners]))
        homography = self._camera.compute_homography(normal=normal, point=self._position, velocity=velocity)
        return self._factory.make_polygon(vertices, homography)

    def _make_wall(self) -> list[Layer]:
        height = sample_log_uniform(self._rng, 0.8, 10)
        side = self._make_panel(self._road_axis * self._rng.uniform(4, 30), height=height)
        front = self._make_panel(self._lateral_axis * self._rng.uniform(1, 6), height=height)
        return side + front

    def _make_fence(self) -> list[Layer]:
        length = self._rng.uniform(3, 15)
        panels = self._make_panel(self._road_axis * length, height=self._rng.uniform(0.7, 2))
        return [self._factory.cut_layer(panel, shapes.cut_vertical_gaps) for panel in panels]

    def _make_pole(self) -> list[Layer]:
        width = sample_log_uniform(self._rng, 0.06, 0.5)
        return self._make_panel(self._lateral_axis * width, height=self._rng.uniform(1, 7))

    def _make_tree(self) -> list[Layer]:
        rng = self._rng
        x, _, depth = self._position
        focal_length = self._camera.intrinsics[0, 0]
        crown_center = self._camera.project_points(self._position - (0, rng.uniform(0.3, 3.5), 0))
        crown_radius = rng.uniform(0.8, 3) * focal_length / depth
        vertices = shapes.sample_blob(rng, radius=crown_radius) + crown_center
        is_near_axis = depth > 3 * abs(x)
        normal = np.array([rng.normal(0, 0.3) * is_near_axis, 0, 1])
        homography = self._camera.compute_homography(normal=normal, point=self._position)
        crowns = self._factory.make_polygon(vertices, homography, contrast=sample_log_uniform(rng, 0.04, 0.2))
        trunks = self._make_panel(self._lateral_axis * 0.3, height=2)
        crowns = [self._factory.cut_layer(crown, shapes.cut_holes) for crown in crowns]
        return trunks + [dataclasses.replace(crown, deformation_std=rng.uniform(0, 0.6)) for crown in crowns]

    def _make_vehicle(self) -> list[Layer]:
        rng = self._rng
        driving_velocity = self._road_axis * rng.uniform(-0.5, 0.3) * self._camera.min_ground_depth
        crossing_velocity = self._lateral_axis * rng.normal(0, 0.7)
        velocities = (_ZERO_VELOCITY, driving_velocity, crossing_velocity)
        min_velocity_z = -_MAX_APPROACH_FRACTION * self._position[2] - self._camera.translation[2]
        velocity = np.maximum(velocities[rng.integers(len(velocities))], (-np.inf, 0, min_velocity_z))
        height = rng.uniform(1.2, 2.4)
        side = self._make_panel(self._road_axis * rng.uniform(2, 5), height=height, velocity=velocity)
        rear = self._make_panel(self._lateral_axis * rng.uniform(1.5, 4), height=height, velocity=velocity)
        return side + rear


def _compose_street(factory: LayerFactory, camera: _Camera) -> list[Layer]:
    rng = factory.rng
    layers = [_make_sky(factory, camera), _make_ground(factory, camera)]
    focal_length, _, principal_x = camera.intrinsics[0]
    object_count = rng.integers(4, 15)
    depths = [camera.min_ground_depth * sample_log_uniform(rng, 0.9, 7) for _ in range(object_count)]
    for depth in sorted(depths, reverse=True):
        column = rng.uniform(-0.1, 1.1) * factory.size[1]
        x = (column - principal_x) * depth / focal_length
        position = np.array([x + np.sign(x) * _ROADSIDE_CLEARANCE, _CAMERA_HEIGHT, depth])
        layers += _RoadsideObjectFactory(factory, camera, position).make_random_object()
    return layers


def compose_driving_scene(factory: LayerFactory) -> list[Layer]:
    """Composes a street as a camera on a car sees it."""
    return _compose_street(factory, _sample_driving_camera(factory.rng, factory.size))


def compose_flight_scene(factory: LayerFactory) -> list[Layer]:
    """Composes a street as a wide-angle camera sees it that moves in any direction and rotates about every axis."""
    return _compose_street(factory, _sample_flying_camera(factory.rng, factory.size))
