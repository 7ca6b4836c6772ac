"""Generated videos of any length with ground truth: sprites that drift, stop and start over a moving background."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.harness import SCENE_SEED
from data_prep.synthetic import shapes
from data_prep.synthetic.random_utils import Size, sample_log_uniform
from data_prep.synthetic.textures import sample_surface

_OBJECT_COUNT = 9
_BACKGROUND_SIZE = (768, 768)
_STOP_PROBABILITY = 0.06  # per frame
_START_PROBABILITY = 0.25  # per frame
_VELOCITY_DECAY = 0.95  # per frame
_VELOCITY_NOISE = 0.3  # per frame, as a fraction of `velocity_std`
_ZOOM_RESTORING_RATE = 0.1  # per frame
_SENSOR_NOISE_STD = 2  # gray levels
_BACKGROUND_INDEX = 0
_OUT_OF_BOUNDS_INDEX = 255


class AnnotatedFrame(NamedTuple):
    """A frame, and the ground truth of the pair that starts with it.

    Attributes:
        image: uint8 RGB [H, W, 3].
        flow: float64 [H, W, 2] in px.
        occlusion_mask: bool [H, W].
        background_mask: bool [H, W].
        motion_onset_mask: bool [H, W], the pixels of sprites that were static in the previous pair and move in this.
    """

    image: np.ndarray
    flow: np.ndarray
    occlusion_mask: np.ndarray
    background_mask: np.ndarray
    motion_onset_mask: np.ndarray


@dataclasses.dataclass(kw_only=True)
class _Sprite:
    """A texture whose pose follows a random walk.

    Attributes:
        rgba: float32 [h, w, 4] in 0..1.
        pose: [4]: x and y of the center in px, rotation in degrees, and log zoom.
        velocity: [4], the change of `pose` to the next frame.
        velocity_std: [4], the standard deviation of `velocity` when the sprite starts to move.
        is_starting: Whether the sprite was static in the previous pair and moves in this one.
    """

    rgba: np.ndarray
    pose: np.ndarray
    velocity: np.ndarray
    velocity_std: np.ndarray
    is_starting: bool = False

    def compute_transform(self, *, frame_offset: int) -> np.ndarray:
        """Computes the affine map [3, 3] from the texture to the frame `frame_offset` after the current one."""
        x, y, angle, log_zoom = self.pose + frame_offset * self.velocity
        height, width = self.rgba.shape[:2]
        center = np.array([width, height]) / 2
        transform = np.vstack([cv2.getRotationMatrix2D(center.tolist(), angle, np.exp(log_zoom)), (0, 0, 1)])
        transform[:2, 2] += (x, y) - center
        return transform

    def advance_frame(self, rng: np.random.Generator, *, can_stop: bool) -> None:
        """Moves the sprite to the next frame, and samples its next velocity."""
        self.pose = self.pose + self.velocity
        is_moving = self.velocity.any()
        self.is_starting = not is_moving and rng.random() < _START_PROBABILITY
        if self.is_starting:
            self.velocity = rng.normal(0, self.velocity_std)
        elif is_moving:
            self.velocity = _VELOCITY_DECAY * self.velocity + rng.normal(0, _VELOCITY_NOISE * self.velocity_std)
            self.velocity[3] -= _ZOOM_RESTORING_RATE * self.pose[3]
            if can_stop and rng.random() < _STOP_PROBABILITY:
                self.velocity[:] = 0

    def wrap_position(self, extent: np.ndarray) -> None:
        """Moves a sprite that has left a frame of `extent` (width, height) to beyond the opposite border."""
        margin = len(self.rgba)
        self.pose[:2] = (self.pose[:2] + margin) % (extent + 2 * margin) - margin


def _make_sprite(
    rng: np.random.Generator, rgba: np.ndarray, *, position: np.ndarray, velocity_std: np.ndarray
) -> _Sprite:
    pose = np.append(position, (0, 0))
    return _Sprite(rgba=rgba, pose=pose, velocity=rng.normal(0, velocity_std), velocity_std=velocity_std)


def _make_background(rng: np.random.Generator, extent: np.ndarray, *, speed: float) -> _Sprite:
    rgb = sample_surface(rng, _BACKGROUND_SIZE, texture_seed=SCENE_SEED, contrast=0.1)
    rgba = np.dstack([rgb, np.ones(_BACKGROUND_SIZE, np.float32)])
    return _make_sprite(rng, rgba, position=extent / 2, velocity_std=speed * np.array([1, 0.4, 0.01, 0.0005]))


def _make_object(rng: np.random.Generator, extent: np.ndarray, *, speed: float) -> _Sprite:
    radius = sample_log_uniform(rng, 8, 80)
    size = (int(4 * radius), int(4 * radius))
    alpha = shapes.rasterize_polygon(shapes.sample_blob(rng, radius=radius) + 2 * radius, size)
    rgb = sample_surface(rng, size, texture_seed=SCENE_SEED, contrast=sample_log_uniform(rng, 0.04, 0.2))
    rgba = np.dstack([rgb, alpha]).astype(np.float32)
    return _make_sprite(rng, rgba, position=rng.random(2) * extent, velocity_std=speed / np.array([1, 2, 8, 800]))


def _render_sprites(sprites: list[_Sprite], size: Size, *, frame_offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 RGB [H, W, 3] in 0..1, and the uint8 [H, W] index of the sprite that each pixel shows."""
    rgb = np.zeros((*size, 3), np.float32)
    sprite_indices = np.zeros(size, np.uint8)
    for index, sprite in enumerate(sprites):
        border_mode = cv2.BORDER_REFLECT_101 if index == _BACKGROUND_INDEX else cv2.BORDER_CONSTANT
        transform = sprite.compute_transform(frame_offset=frame_offset)
        rgba = cv2.warpAffine(sprite.rgba, transform[:2], size[::-1], borderMode=border_mode)
        rgb += rgba[..., 3:] * (rgba[..., :3] - rgb)
        sprite_indices[rgba[..., 3] > 0.5] = index
    return rgb, sprite_indices


def _render_annotated_frame(rng: np.random.Generator, sprites: list[_Sprite], size: Size) -> AnnotatedFrame:
    rgb, sprite_indices1 = _render_sprites(sprites, size, frame_offset=0)
    _, sprite_indices2 = _render_sprites(sprites, size, frame_offset=1)
    y, x = np.indices(size)
    homogeneous_coords = np.dstack([x, y, np.ones(size)])
    target_coords = np.zeros((*size, 2), np.float32)
    for index, sprite in enumerate(sprites):
        motion = sprite.compute_transform(frame_offset=1) @ np.linalg.inv(sprite.compute_transform(frame_offset=0))
        sprite_mask = sprite_indices1 == index
        target_coords[sprite_mask] = homogeneous_coords[sprite_mask] @ motion[:2].T
    target_indices = cv2.remap(
        sprite_indices2,
        target_coords[..., 0],
        target_coords[..., 1],
        interpolation=cv2.INTER_NEAREST,
        borderValue=(_OUT_OF_BOUNDS_INDEX,),
    )
    noise = _SENSOR_NOISE_STD * rng.standard_normal(rgb.shape, np.float32)
    is_starting = np.array([sprite.is_starting for sprite in sprites])
    return AnnotatedFrame(
        image=(255 * rgb + noise).clip(0, 255).astype(np.uint8),
        flow=target_coords - homogeneous_coords[..., :2],
        occlusion_mask=target_indices != sprite_indices1,
        background_mask=sprite_indices1 == _BACKGROUND_INDEX,
        motion_onset_mask=is_starting[sprite_indices1],
    )


def generate_video(size: Size, *, seed: int, camera_speed: float, object_speed: float) -> Iterator[AnnotatedFrame]:
    """Generates an endless video.

    Args:
        size: (H, W) of the frames in px.
        seed: Selects the sprites and their motion.
        camera_speed: Typical speed of the background in px per frame.
        object_speed: Typical speed of the other sprites in px per frame.

    Yields:
        Consecutive frames with their ground truth.
    """
    rng = np.random.default_rng([SCENE_SEED, seed])
    extent = np.array(size[::-1], float)
    background = _make_background(rng, extent, speed=camera_speed)
    objects = [_make_object(rng, extent, speed=object_speed) for _ in range(_OBJECT_COUNT)]
    while True:
        yield _render_annotated_frame(rng, [background, *objects], size)
        background.advance_frame(rng, can_stop=False)
        for sprite in objects:
            sprite.advance_frame(rng, can_stop=True)
            sprite.wrap_position(extent)
