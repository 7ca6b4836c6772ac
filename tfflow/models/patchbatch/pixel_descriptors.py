"""Computes the descriptors of individual pixels with any descriptor network."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.core.progress import track_progress
from tfflow.models.base import DescriptorNetwork
from tfflow.ops.sampling import make_coords_grid

# Of one image's descriptors. It allows a KITTI image with patchbatch71, or 1920x1080 with patchbatch51.
_MAX_VALUE_COUNT = 2**30
_FLOAT32_CHUNK_SIZE = 4096  # pixels whose descriptors are in float32 at a time


class PixelDescriber:
    """Runs a descriptor network on batches of pixels, so that it needs little more memory than its output does."""

    def __init__(self, network: DescriptorNetwork) -> None:
        self._network = network
        image_spec = tf.TensorSpec([None, None, 3])
        self._prepare_image = tf.function(network.prepare_image, autograph=False).get_concrete_function(image_spec)
        prepared_spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, self._prepare_image.structured_outputs)
        signature = [prepared_spec, tf.TensorSpec([network.point_batch_size, 2])]
        self._describe_points = tf.function(network.describe_points, input_signature=signature, autograph=False)

    def _describe_in_batches(self, image: np.ndarray | tf.Tensor, points: np.ndarray) -> Iterator[np.ndarray]:
        """Yields float32 [point_batch_size, descriptor_size]. The last batch is padded by repeating its points."""
        prepared = self._prepare_image(tf.cast(image, tf.float32))
        batch_size = self._network.point_batch_size
        for start in range(0, len(points), batch_size):
            padded_points = np.resize(points[start : start + batch_size], (batch_size, 2))
            yield self._describe_points(prepared, padded_points).numpy()

    def __call__(self, image: np.ndarray | tf.Tensor, point_sets: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Computes the descriptors of several sets of points of one image.

        Args:
            image: RGB [H, W, 3] of any numeric dtype and range.
            point_sets: Arrays [N, 2] of (x, y) in px. N may differ between them.

        Yields:
            Float32 [N, descriptor_size] for each set.
        """
        points = np.concatenate(point_sets).astype(np.float32)
        batches = self._describe_in_batches(image, points)
        descriptor_size = self._network.descriptor_size
        buffered = np.empty((0, descriptor_size), np.float32)
        with track_progress(range(0), label="describe", total=len(points), unit="px", transient=True) as progress_bar:
            for point_count in map(len, point_sets):
                descriptors = np.empty((point_count, descriptor_size), np.float32)
                filled_count = 0
                while filled_count < point_count:
                    if not len(buffered):
                        buffered = next(batches)
                    chunk, buffered = np.split(buffered, [point_count - filled_count])
                    descriptors[filled_count : filled_count + len(chunk)] = chunk
                    filled_count += len(chunk)
                    progress_bar.update(len(chunk))
                yield descriptors

    def describe_all_pixels(self, image: tf.Tensor) -> tf.Tensor:
        """Computes the descriptor of every pixel.

        Args:
            image: RGB [H, W, 3] of any numeric dtype and range.

        Returns:
            Float16 [H, W, descriptor_size].

        Raises:
            InputError: If the result would have more than 2 ** 30 values.
        """
        height, width = image.shape[:2]
        pixel_count = height * width
        descriptor_size = self._network.descriptor_size
        max_pixel_count = _MAX_VALUE_COUNT // descriptor_size
        if pixel_count > max_pixel_count:
            raise InputError(
                f"{self._network.name} supports images of at most {max_pixel_count:,} pixels, got {pixel_count:,}"
            )
        coords = make_coords_grid(height, width).numpy().reshape(-1, 2)
        point_sets = np.array_split(coords, math.ceil(pixel_count / _FLOAT32_CHUNK_SIZE))
        descriptors = tf.concat([tf.cast(chunk, tf.float16) for chunk in self(image, point_sets)], 0)
        return tf.reshape(descriptors, [height, width, descriptor_size])
