"""Effects between a scene and its image files: camera roll, atmosphere, reflections, sensor, overlays and codecs.

`apply_camera_roll` acts on layers. The effects up to `simulate_sensor` act on a list of float32 RGB images [H, W, 3] in
about 0..1, and those after it on a `FlowPair` of uint8 images.
"""

import dataclasses
import string
from collections.abc import Callable

import av
import cv2
import numpy as np

from data_prep.synthetic import textures
from data_prep.synthetic.layers import Layer, make_similarity_matrix
from data_prep.synthetic.random_utils import Size, sample_log_uniform, sample_smooth_noise
from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.io.video.writer import pad_to_even_size

_MAX_ROLL_DEGREES = 60
_MAX_ZOOM = 2.4
_MAX_HAZE_ALPHA = 0.9
_SMOKE_OCTAVE_COUNT = 4
_DEFOCUS_PROBABILITY = 0.25
_WHITE_POINT_QUANTILE = 0.98
_SHADOW_CRUSH_PROBABILITY = 0.75  # otherwise the tone curve compresses the highlights
_HORIZONTAL_BANDS_PROBABILITY = 0.85
_LETTERBOX_PROBABILITY = 0.75  # otherwise the overlay is a caption
_OVERLAY_ALPHA_THRESHOLD = 0.5  # above which a pixel belongs to the overlay
_CAPTION_CHARACTERS = list(string.digits + string.ascii_letters + "   ")
_CAPTION_LENGTH = 14


def _blend_color(image: np.ndarray, color: float | np.ndarray | np.float32, alpha: np.ndarray) -> np.ndarray:
    """Blends `color` over `image` [H, W, 3] with `alpha` [H, W, 1]."""
    blended: np.ndarray = image + alpha * (color - image)
    return blended


def _round_to_uint8(image: np.ndarray) -> np.ndarray:
    rounded: np.ndarray = np.clip(image + 0.5, 0, 255).astype(np.uint8)
    return rounded


def _map_images(pair: FlowPair, transform: Callable[[np.ndarray], np.ndarray]) -> FlowPair:
    return dataclasses.replace(pair, image1=transform(pair.image1), image2=transform(pair.image2))


def apply_camera_roll(rng: np.random.Generator, layers: list[Layer], size: Size) -> list[Layer]:
    """Rotates image 2 by up to `_MAX_ROLL_DEGREES`, zooms it by up to `_MAX_ZOOM`, or does some of both."""
    roll_fraction = rng.choice([0, 1, rng.random()])
    degrees = roll_fraction * rng.uniform(-_MAX_ROLL_DEGREES, _MAX_ROLL_DEGREES)
    zoom = _MAX_ZOOM ** ((1 - roll_fraction) * rng.uniform(-0.7, 1))
    center = rng.uniform(0.3, 0.7, 2) * size[::-1]
    similarity = make_similarity_matrix(center, degrees=degrees, zoom=zoom)
    return [dataclasses.replace(layer, homography=similarity @ layer.homography) for layer in layers]


def add_haze(rng: np.random.Generator, images: list[np.ndarray], *, severity: float) -> list[np.ndarray]:
    """Covers the images with haze that ignores the scene's motion and differs between them by `severity` (0..1)."""
    shape = (*images[0].shape[:2], 1)
    wavelength = sample_log_uniform(rng, 40, 200)
    shared_noise = sample_smooth_noise(rng, shape, wavelength=wavelength)
    mean_alpha = rng.uniform(0.1, 0.7)
    gray_level = rng.uniform(0.3, 0.9)
    hazy_images = []
    for image in images:
        noise = shared_noise + severity * sample_smooth_noise(rng, shape, wavelength=wavelength)
        alpha = np.clip(mean_alpha + 0.15 * noise, 0, _MAX_HAZE_ALPHA)
        hazy_images.append(_blend_color(image, gray_level, alpha))
    return hazy_images


def add_smoke(rng: np.random.Generator, images: list[np.ndarray]) -> list[np.ndarray]:
    """Covers both images with smoke that drifts and curls independently of the surfaces behind it."""
    height, width = images[0].shape[:2]
    wavelength = sample_log_uniform(rng, 30, 130)
    persistence = rng.uniform(0.4, 0.65)

    def sample_fractal_noise() -> np.ndarray:
        octaves = [
            sample_smooth_noise(rng, (height, width), wavelength=wavelength / 2**octave) * persistence**octave
            for octave in range(_SMOKE_OCTAVE_COUNT)
        ]
        noise: np.ndarray = np.add.reduce(octaves)
        return noise

    noise1 = sample_fractal_noise()
    speed = sample_log_uniform(rng, 1, 40)
    innovation_weight = rng.uniform(0, 0.6)
    drift = rng.normal(0, 0.7, 2)
    turbulence = sample_smooth_noise(rng, (height, width, 2), wavelength=150)
    smoke_flow = speed * (drift + 0.3 * turbulence)
    coords = np.stack(np.meshgrid(np.arange(width), np.arange(height)), axis=-1)
    source = (coords - smoke_flow).astype(np.float32)
    advected = cv2.remap(noise1, source[..., 0], source[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT_101)
    noise2 = (1 - innovation_weight**2) ** 0.5 * advected + innovation_weight * sample_fractal_noise()

    median_density = sample_log_uniform(rng, 0.04, 0.35)
    log_density_std = rng.uniform(0.25, 0.8)
    gray_level = rng.uniform(0.35, 0.9)
    color = (gray_level * np.exp(rng.normal(0, 0.05, 3))).astype(np.float32)
    smoky_images = []
    for image, noise in zip(images, (noise1, noise2), strict=True):
        density = median_density * np.exp(log_density_std * noise[..., None])
        smoky_images.append(_blend_color(image, color, 1 - np.exp(-density)))
    return smoky_images


def add_glare(rng: np.random.Generator, images: list[np.ndarray], *, texture_seed: int) -> list[np.ndarray]:
    """Adds the same static glare to both images, as from reflections or dirt on glass in front of the camera."""
    size = images[0].shape[:2]
    pattern = textures.sample_pattern(rng, size, texture_seed=texture_seed, zoom=sample_log_uniform(rng, 0.8, 4))
    pattern = cv2.GaussianBlur(pattern, (0, 0), sigmaX=rng.uniform(0.5, 3))
    noise = sample_smooth_noise(rng, (*size, 1), wavelength=sample_log_uniform(rng, 60, 250))
    strength = sample_log_uniform(rng, 0.008, 0.05)
    glare = np.clip(noise, 0, 1) * (pattern + 2) * strength
    return [image + glare for image in images]


def simulate_sensor(rng: np.random.Generator, images: list[np.ndarray], *, severity: float) -> list[np.ndarray]:
    """Applies defocus, gain, gamma, noise, sharpening and quantization.

    Args:
        rng: Random generator.
        images: float32 RGB [H, W, 3] each, in about 0..1.
        severity: 0..1. Noise, and the differences of defocus and gain between the images, grow with it.

    Returns:
        uint8 RGB [H, W, 3] for each image.
    """
    median_gain = sample_log_uniform(rng, 0.6, 1.7)
    gamma = sample_log_uniform(rng, 0.7, 1.5)
    median_sigma = rng.choice([0, rng.uniform(0.4, 1.4)], p=[1 - _DEFOCUS_PROBABILITY, _DEFOCUS_PROBABILITY])
    sharpening = rng.uniform(0, 1.2)
    noise_std = sample_log_uniform(rng, 0.0005, 0.014) * (1 + severity)
    quantized_images = []
    for image in images:
        sigma = float(median_sigma * np.exp(rng.normal(0, 0.4 * severity)))
        if sigma:
            image = cv2.GaussianBlur(image, (0, 0), sigmaX=sigma)
        noise = noise_std * sample_smooth_noise(rng, (*image.shape[:2], 1), wavelength=1.0)
        gain = median_gain * float(np.exp(rng.normal(0, 0.005 + 0.07 * severity)))
        image = cv2.pow(np.maximum(image * gain, 1e-4), gamma) + noise
        low_pass = cv2.GaussianBlur(image, (3, 3), sigmaX=0)
        image = cv2.addWeighted(image, 1 + sharpening, low_pass, -sharpening, gamma=0)
        quantized_images.append(_round_to_uint8(image * 255))
    return quantized_images


def add_reflection(rng: np.random.Generator, pair: FlowPair, *, texture_seed: int) -> FlowPair:
    """Adds a faint static pattern to much of both images, like the reflection in a windshield."""
    size = pair.image1.shape[:2]
    pattern = textures.sample_pattern(rng, size, texture_seed=texture_seed, zoom=sample_log_uniform(rng, 0.8, 5))
    luminance = cv2.GaussianBlur(pattern.mean(axis=-1), (0, 0), sigmaX=sample_log_uniform(rng, 0.4, 2.5))
    noise = sample_smooth_noise(rng, size, wavelength=sample_log_uniform(rng, 100, 400))
    coverage = np.clip(noise + rng.uniform(0, 1.2), 0, 1)
    offset = rng.uniform(1, 4)
    strength = sample_log_uniform(rng, 1.5, 10)
    reflection = coverage * (luminance + offset) * strength
    return _map_images(pair, lambda image: _round_to_uint8(image + reflection[..., None]))


def apply_tone_curve(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Compresses the shadows or the highlights of both images, so that large regions have little contrast."""
    white_point = max(np.quantile(pair.image1[::4, ::4], _WHITE_POINT_QUANTILE), 1)
    levels = np.minimum(np.arange(256) / white_point, 1)
    exponent = rng.uniform(1.4, 2.6)
    curve = levels**exponent if rng.random() < _SHADOW_CRUSH_PROBABILITY else 1 - (1 - levels) ** exponent
    lookup_table = np.rint(255 * curve).astype(np.uint8)
    return _map_images(pair, lambda image: cv2.LUT(image, lookup_table))


def apply_exposure_change(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Changes the exposure and white balance of image 2, as a camera does when a bright object comes into view."""
    log_exposure = rng.normal(0, 0.06)
    log_white_balance = rng.normal(0, 0.01, 3)
    gains = np.exp(log_exposure + log_white_balance)
    return dataclasses.replace(pair, image2=_round_to_uint8(pair.image2 * gains))


def add_flicker(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Multiplies each image by bands of a random phase, as a flickering lamp does under a rolling shutter."""
    axis = 0 if rng.random() < _HORIZONTAL_BANDS_PROBABILITY else 1
    periods = np.arange(pair.image1.shape[axis]) / sample_log_uniform(rng, 15, 250)
    amplitude = rng.uniform(0.03, 0.3)

    def modulate_image(image: np.ndarray) -> np.ndarray:
        gain = 1 + amplitude * np.sin(2 * np.pi * (periods + rng.random()))
        return _round_to_uint8(image * np.expand_dims(gain.astype(np.float32), (1 - axis, 2)))

    return _map_images(pair, modulate_image)


def add_fixed_pattern_noise(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Defocuses both images and adds the same noise per pixel and per column, as a thermal sensor does."""
    size = pair.image1.shape[:2]
    pattern = rng.standard_normal(size, np.float32)
    pattern += rng.uniform(0, 2.5) * rng.standard_normal(size[1], np.float32)
    pattern *= sample_log_uniform(rng, 0.015, 0.12) * float(pair.image1[::8, ::8].std()) / pattern.std()
    sigma = sample_log_uniform(rng, 0.3, 4)
    return _map_images(pair, lambda image: _round_to_uint8(cv2.GaussianBlur(image, (0, 0), sigma) + pattern[..., None]))


def apply_local_lighting_change(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Multiplies image 2 by a smooth gain that is unrelated to the scene's motion, as clouds and lamps do."""
    noise = sample_smooth_noise(rng, (*pair.image2.shape[:2], 1), wavelength=sample_log_uniform(rng, 35, 250))
    gain = np.exp(noise * rng.uniform(0.03, 0.2))
    return dataclasses.replace(pair, image2=_round_to_uint8(pair.image2 * gain))


def _sample_letterbox_alpha(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Samples the alpha, float32 [H, W], of bars at the top and bottom, at the sides, or at both."""
    alpha = np.zeros(size, np.float32)
    layouts = ([alpha], [alpha], [alpha.T], [alpha, alpha.T])
    for view in layouts[rng.integers(len(layouts))]:
        thickness = rng.uniform(0.02, 0.22) * len(view)
        is_present = rng.choice([0, 1], size=2, p=(0.15, 0.85))
        leading_thickness, trailing_thickness = (thickness * is_present).astype(int)
        view[:leading_thickness] = 1
        view[len(view) - trailing_thickness :] = 1
    return alpha


def _sample_caption_alpha(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Samples the alpha, float32 [H, W], of one line of random text."""
    mask = np.zeros(size, np.uint8)
    text = "".join(rng.choice(_CAPTION_CHARACTERS, size=_CAPTION_LENGTH))
    origin = (rng.uniform(0, 1, 2) * size[::-1]).astype(int).tolist()
    font_scale = sample_log_uniform(rng, 0.5, 2)
    thickness = int(2 * font_scale) + 1
    cv2.putText(
        mask, text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, color=255, thickness=thickness, lineType=cv2.LINE_AA
    )
    return mask / np.float32(255)


def add_overlay(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Draws static letterbox bars or a caption on both images.

    The overlay's pixels get zero flow and zero previous flow, and the pixels that move behind it become occluded.
    """
    size = pair.image1.shape[:2]
    if rng.random() < _LETTERBOX_PROBABILITY:
        alpha = _sample_letterbox_alpha(rng, size)
        color = np.float32(rng.choice([0, 0, 16, rng.uniform(0, 255)]))
    else:
        alpha = _sample_caption_alpha(rng, size)
        color = np.float32(rng.uniform(100, 255, 3))
    pair = _map_images(pair, lambda image: np.rint(_blend_color(image, color, alpha[..., None])).astype(np.uint8))

    flow = pair.ground_truth.flow
    y, x = np.indices(size, np.float32)
    target_alpha = cv2.remap(alpha, x + flow[..., 0], y + flow[..., 1], cv2.INTER_NEAREST)
    is_occluded = ~pair.ground_truth.compute_visible_mask() | (target_alpha > _OVERLAY_ALPHA_THRESHOLD)
    is_overlay = alpha > _OVERLAY_ALPHA_THRESHOLD
    ground_truth = GroundTruth(
        flow=flow * ~is_overlay[..., None], valid=pair.ground_truth.valid, occluded=is_occluded & ~is_overlay
    )

    previous_flow = pair.previous_flow
    if previous_flow is not None:
        is_scene = cv2.resize(alpha, previous_flow.shape[1::-1]) < _OVERLAY_ALPHA_THRESHOLD
        previous_flow = previous_flow * is_scene[..., None]
    return dataclasses.replace(pair, ground_truth=ground_truth, previous_flow=previous_flow)


def apply_jpeg_compression(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Encodes and decodes both images as JPEG, at one random quality."""
    quality = int(rng.uniform(30, 95))

    def compress_image(image: np.ndarray) -> np.ndarray:
        _, encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))

    return _map_images(pair, compress_image)


def apply_video_compression(rng: np.random.Generator, pair: FlowPair) -> FlowPair:
    """Encodes and decodes the pair as H.264, which freezes faint texture, drags it with nearby motion or blocks it."""
    height, width = pair.image1.shape[:2]
    padded_images = [pad_to_even_size(pair.image1), pad_to_even_size(pair.image2)]
    x264_parameters = {
        "qp": rng.integers(18, 37),
        "weightp": rng.choice([0, 0, 1]),
        "keyint": rng.choice([1, 9, 9, 9]),
        "ipratio": 1,
        "scenecut": 0,
        "threads": 1,
        "cpu-independent": 1,
    }
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = padded_images[0].shape[:2]
    encoder.pix_fmt = "yuv420p"
    encoder.options = {
        "preset": "veryfast",
        "x264-params": ":".join(f"{name}={value}" for name, value in x264_parameters.items()),
    }
    decoder = av.CodecContext.create("h264", "r")

    # A final None flushes each codec.
    input_frames = [av.VideoFrame.from_ndarray(image) for image in padded_images]
    packets = [packet for frame in (*input_frames, None) for packet in encoder.encode(frame)]
    output_frames = [frame for packet in (*packets, None) for frame in decoder.decode(packet)]
    image1, image2 = (frame.to_ndarray(format="rgb24")[:height, :width].astype(np.uint8) for frame in output_frames)
    return dataclasses.replace(pair, image1=image1, image2=image2)
