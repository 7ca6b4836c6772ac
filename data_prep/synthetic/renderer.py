"""Renders a stack of layers into two images, and derives flow and occlusion from the same coordinate maps."""

import dataclasses

import cv2
import numpy as np

from data_prep.synthetic.layers import Layer
from data_prep.synthetic.random_utils import Size, sample_log_uniform, sample_smooth_noise
from tfflow.datasets.pair import PREVIOUS_FLOW_STRIDE, FlowPair, GroundTruth, compute_in_bounds_mask

type _Window = tuple[slice, slice]  # rows and columns of an image

_VISIBILITY_THRESHOLD = 0.5  # alpha above which a layer determines a pixel's flow
_MIN_DEPTH = 1e-2  # homogeneous coordinate
_MAX_SAMPLE_COORDINATE = 4e3  # px
_MAX_BLUR_LENGTH = 44  # px
_RELIGHTING_SATURATION_DISPLACEMENT = 100.0  # px at which a surface's change of appearance stops growing
_SPECULAR_PROBABILITY = 0.3  # per bounded layer
_DEFORMATION_OCTAVE_COUNT = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class RenderConfig:
    """Motion blur and lighting of one scene.

    Attributes:
        shutter_fraction: Length of the motion blur as a fraction of the displacement.
        relighting_std: Standard deviation of a fast surface's log gain between the two images.
        specular_log_gain: float32 [H, W], log gain of the specular reflections that slide over some layers.
    """

    shutter_fraction: float = 0.0
    relighting_std: float = 0.0
    specular_log_gain: np.ndarray | None = None


class _FrameBuffer:
    """An image that is composited from back to front, with the index of the layer that is visible at each pixel."""

    def __init__(self, size: Size) -> None:
        self.rgb = np.zeros((*size, 3), np.float32)
        self.layer_indices = np.zeros(size, np.int16)

    def composite_layer(
        self, rgba: np.ndarray, window: _Window, *, layer_index: int, blur_kernel: np.ndarray | None
    ) -> np.ndarray:
        """Blends `rgba` (float32 [h, w, 4]) over `window` and returns the mask [h, w] of its visible pixels."""
        is_visible = rgba[..., 3] > _VISIBILITY_THRESHOLD
        self.layer_indices[window][is_visible] = layer_index
        if blur_kernel is not None:
            rgba = cv2.filter2D(rgba, ddepth=-1, kernel=blur_kernel)
        rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
        alpha = np.clip(rgba[..., 3], 0, 1)
        self.rgb[window] = cv2.blendLinear(rgb, self.rgb[window], alpha, 1 - alpha)
        return is_visible


def _apply_homography(homography: np.ndarray, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maps points, keeping their dtype. Points that pass behind the camera land far outside any image."""
    scaled_x, scaled_y, depth = (row[0] * x + (row[1] * y + row[2]) for row in homography.tolist())
    depth = np.maximum(depth, _MIN_DEPTH)
    return scaled_x / depth, scaled_y / depth


def _make_full_window(size: Size) -> _Window:
    return slice(0, size[0]), slice(0, size[1])


def _compute_bounding_slice(coordinates: np.ndarray, *, margin: float, limit: int) -> slice:
    bounds = np.clip([coordinates.min() - margin, coordinates.max() + margin], 0, limit)
    return slice(*bounds.astype(int).tolist())


def _compute_window(layer: Layer, homography: np.ndarray, size: Size, *, margin: float) -> _Window:
    """Returns the part of the image that `layer` can cover under `homography`, enlarged by `margin` px."""
    if layer.is_unbounded:
        return _make_full_window(size)
    height, width = layer.size
    corners = layer.origin + np.array([(0, 0), (width, 0), (0, height), (width, height)])
    x, y = _apply_homography(homography, *corners.T)
    rows = _compute_bounding_slice(y, margin=margin, limit=size[0])
    columns = _compute_bounding_slice(x, margin=margin, limit=size[1])
    return rows, columns


def _make_coords_grid(window: _Window) -> tuple[np.ndarray, np.ndarray]:
    """Returns the x and y coordinates, float32 [h, w] each, of the pixels in `window`."""
    rows, columns = window
    x, y = np.meshgrid(
        np.arange(columns.start, columns.stop, dtype=np.float32), np.arange(rows.start, rows.stop, dtype=np.float32)
    )
    return x, y


def _make_motion_blur_kernel(blur_vector: np.ndarray) -> np.ndarray | None:
    """Returns the float32 kernel of a blur along `blur_vector` [2] in px, or None if that is too short to see."""
    length = np.abs(blur_vector).max()
    radius = int(length / 2)
    if radius == 0:
        return None
    sample_count = 4 * radius
    offsets = np.linspace(-1, 1, sample_count)[:, None] * blur_vector * (radius / length)
    dx, dy = np.rint(offsets).astype(int).T
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    np.add.at(kernel, (dy + radius, dx + radius), 1 / sample_count)
    return kernel


def _interpolate_layer(layer: Layer, scene_x: np.ndarray, scene_y: np.ndarray) -> np.ndarray:
    """Returns the layer's RGBA, float32 [h, w, 4], at scene coordinates (float32 [h, w] each, in px)."""
    left, top = layer.origin.tolist()
    x = np.clip(scene_x - left, -_MAX_SAMPLE_COORDINATE, _MAX_SAMPLE_COORDINATE)
    y = np.clip(scene_y - top, -_MAX_SAMPLE_COORDINATE, _MAX_SAMPLE_COORDINATE)
    border_mode = cv2.BORDER_REFLECT_101 if layer.is_unbounded else cv2.BORDER_REPLICATE
    rgba = cv2.remap(layer.rgba, x, y, cv2.INTER_LINEAR, borderMode=border_mode)
    if not layer.is_unbounded:
        height, width = layer.size
        rgba[..., 3] *= (x > -1) & (x < width) & (y > -1) & (y < height)
    return rgba


def _apply_log_gain(rgba: np.ndarray, log_gain: np.ndarray) -> np.ndarray:
    """Multiplies the color of `rgba` [h, w, 4] by the exponential of `log_gain` [h, w]."""
    gain = np.exp(log_gain)
    scaled: np.ndarray = rgba * cv2.merge([gain, gain, gain, np.ones_like(gain)])
    return scaled


def _sample_relighting(rng: np.random.Generator, displacement: np.ndarray, *, std: float) -> np.ndarray:
    """Samples a smooth log gain, float32 [h, w], that grows with `displacement` (float32 [h, w], in px)."""
    offset = rng.normal(0, 0.7)
    noise = sample_smooth_noise(rng, displacement.shape, wavelength=sample_log_uniform(rng, 12, 150))
    strength = np.minimum(displacement / _RELIGHTING_SATURATION_DISPLACEMENT, 1)
    log_gain: np.ndarray = (offset + 0.7 * noise) * strength * std
    return log_gain


def _sample_deformation(
    rng: np.random.Generator, layer: Layer, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Samples the layer's non-rigid motion (dx, dy), each float32 of `shape`, in px."""
    wavelength = max(rng.uniform(30, 120), 8 * layer.deformation_std)
    octave_count = _DEFORMATION_OCTAVE_COUNT if layer.deformation_persistence else 1

    def sample_component() -> np.ndarray:
        octaves = []
        for octave in range(octave_count):
            amplitude = float(layer.deformation_std * layer.deformation_persistence**octave)
            octaves.append(amplitude * sample_smooth_noise(rng, shape, wavelength=wavelength / 2**octave))
        component: np.ndarray = np.add.reduce(octaves)
        return component

    return sample_component(), sample_component()


def _compute_occlusion(flow: np.ndarray, buffer1: _FrameBuffer, buffer2: _FrameBuffer) -> np.ndarray:
    """Returns bool [H, W]: the pixels of image 1 whose target is outside image 2 or shows another layer."""
    x, y = _make_coords_grid(_make_full_window(flow.shape[:2]))
    target_indices = cv2.remap(buffer2.layer_indices, x + flow[..., 0], y + flow[..., 1], cv2.INTER_NEAREST)
    is_occluded: np.ndarray = (target_indices != buffer1.layer_indices) | ~compute_in_bounds_mask(flow)
    return is_occluded


def render_scene(rng: np.random.Generator, layers: list[Layer], size: Size, config: RenderConfig) -> FlowPair:
    """Renders both images of a scene and their ground truth.

    Args:
        rng: Random generator, for deformations and lighting.
        layers: From back to front. The first is unbounded and opaque.
        size: (H, W) of the images.
        config: Motion blur and lighting.

    Returns:
        Two float32 RGB images [H, W, 3], mostly in 0..1, with float32 flow [H, W, 2] in px and bool occlusion [H, W].
    """
    buffer1 = _FrameBuffer(size)
    buffer2 = _FrameBuffer(size)
    flow = np.zeros((*size, 2), np.float32)
    for layer_index, layer in enumerate(layers):
        center = layer.center
        translation = np.array(_apply_homography(layer.homography, *center)) - center
        blur_vector = np.clip(translation * config.shutter_fraction, -_MAX_BLUR_LENGTH, _MAX_BLUR_LENGTH)
        blur_kernel = _make_motion_blur_kernel(blur_vector)
        margin = 2 + np.abs(blur_vector).max() / 2
        is_specular = not layer.is_unbounded and rng.random() < _SPECULAR_PROBABILITY
        specular_log_gain = config.specular_log_gain if is_specular else None

        # Image 1 shows the deformed layer. Mapping its scene points forward gives the flow.
        window = _compute_window(layer, np.eye(3), size, margin=margin + 3 * layer.deformation_std)
        x, y = _make_coords_grid(window)
        if x.size:
            scene_x = x
            scene_y = y
            if layer.deformation_std:
                dx, dy = _sample_deformation(rng, layer, x.shape)
                scene_x = x + dx
                scene_y = y + dy
            rgba = _interpolate_layer(layer, scene_x, scene_y)
            if specular_log_gain is not None:
                rgba = _apply_log_gain(rgba, specular_log_gain[window])
            is_visible = buffer1.composite_layer(rgba, window, layer_index=layer_index, blur_kernel=blur_kernel)
            target_x, target_y = _apply_homography(layer.homography, scene_x, scene_y)
            np.copyto(flow[window], cv2.merge([target_x - x, target_y - y]), where=is_visible[..., None])

        # Image 2 shows the layer through the inverse homography, under changed lighting.
        window = _compute_window(layer, layer.homography, size, margin=margin)
        x, y = _make_coords_grid(window)
        if x.size:
            scene_x, scene_y = _apply_homography(np.linalg.inv(layer.homography), x, y)
            displacement = cv2.magnitude(scene_x - x, scene_y - y)
            log_gain = _sample_relighting(rng, displacement, std=config.relighting_std)
            if layer.relighting_std:
                noise = sample_smooth_noise(rng, x.shape, wavelength=sample_log_uniform(rng, 6, 50))
                log_gain += layer.relighting_std * noise
            if specular_log_gain is not None:
                specular_shift = (translation[::-1] * rng.uniform(0, 1, 2)).astype(int)
                log_gain += np.roll(specular_log_gain, specular_shift, axis=(0, 1))[window]
            rgba = _apply_log_gain(_interpolate_layer(layer, scene_x, scene_y), log_gain)
            buffer2.composite_layer(rgba, window, layer_index=layer_index, blur_kernel=blur_kernel)

    ground_truth = GroundTruth(
        flow=flow, valid=np.ones(size, bool), occluded=_compute_occlusion(flow, buffer1, buffer2)
    )
    return FlowPair(buffer1.rgb, buffer2.rgb, ground_truth)


def render_previous_flow(layers: list[Layer], previous_homographies: list[np.ndarray], size: Size) -> np.ndarray:
    """Computes the flow into image 1 from the frame before it, which is not rendered.

    Args:
        layers: From back to front.
        previous_homographies: For each layer, the homography [3, 3] from the previous frame to image 1.
        size: (H, W) of the images.

    Returns:
        float32 [H/4, W/4, 2] in full-resolution px, on the previous frame's grid.
    """
    grid_size = (size[0] // PREVIOUS_FLOW_STRIDE, size[1] // PREVIOUS_FLOW_STRIDE)
    columns, rows = _make_coords_grid(_make_full_window(grid_size))
    center_offset = (PREVIOUS_FLOW_STRIDE - 1) / 2
    x = PREVIOUS_FLOW_STRIDE * columns + center_offset
    y = PREVIOUS_FLOW_STRIDE * rows + center_offset
    flow = np.zeros((*grid_size, 2), np.float32)
    for layer_index, (layer, homography) in enumerate(zip(layers, previous_homographies, strict=True)):
        target_x, target_y = _apply_homography(homography, x, y)
        alpha = _interpolate_layer(layer, target_x, target_y)[..., 3:]
        is_visible = (alpha > _VISIBILITY_THRESHOLD) | (layer_index == 0)
        np.copyto(flow, cv2.merge([target_x - x, target_y - y]), where=is_visible)
    return flow
