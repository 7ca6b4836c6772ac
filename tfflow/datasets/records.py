"""The record schema and its readers. One tf.train.Example stores an image pair, its ground truth and its triplets."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.datasets.manifest import SPLITS, Shard, find_shards
from tfflow.datasets.pair import PREVIOUS_FLOW_STRIDE, FlowPair
from tfflow.io import images
from tfflow.io.paths import PathLike, to_location
from tfflow.ops import sampling
from tfflow.runtime.tracing import disable_autograph

_VALID_BIT = 1  # of the "mask" feature
_OCCLUDED_BIT = 2

# A TFRecord file frames each record with its length and two checksums.
_LENGTH_BYTE_COUNT = 8
_FRAMING_BYTE_COUNT = 16

# Byte offsets in a PNG file.
_PNG_EXTENT_OFFSET = 16  # width and height, two big-endian int32
_PNG_BIT_DEPTH_OFFSET = 24

_PATCH_BATCH_SIZE = 64  # triplets whose patches are extracted at once


class Record[Image = tf.Tensor](NamedTuple):
    """A decoded record. The attributes are public, and named after the stored features.

    Attributes:
        name: String scalar.
        first: Image 1: float32 [H, W, 3] in 0..1, or an `EncodedPng` from `parse_record_lazily`.
        second: Image 2, likewise.
        flow: float32 [H, W, 2] in px.
        valid: bool [H, W].
        occluded: bool [H, W], the valid pixels that are occluded or out of bounds in image 2.
        triplets: float32 [N, 3, 2], (x, y) in px of the anchor, the positive and the baseline negative.
        earlier: float32 [H/4, W/4, 2] in px, the flow from the preceding frame to image 1. It has no rows if unknown.
    """

    name: tf.Tensor
    first: Image
    second: Image
    flow: tf.Tensor
    valid: tf.Tensor
    occluded: tf.Tensor
    triplets: tf.Tensor
    earlier: tf.Tensor


class EncodedPng(NamedTuple):
    """An 8-bit or 16-bit PNG file in a string scalar."""

    content: tf.Tensor

    def read_extent(self) -> tf.Tensor:
        """Reads (width, height) in px from the header, as float32 [2]."""
        extent_bytes = tf.strings.substr(self.content, _PNG_EXTENT_OFFSET, 2 * tf.int32.size)
        extent = tf.io.decode_raw(extent_bytes, tf.int32, little_endian=False)
        return tf.cast(tf.ensure_shape(extent, [2]), tf.float32)

    def decode_image(self, crop_fn: Callable[[tf.Tensor], tf.Tensor] = tf.identity) -> tf.Tensor:
        """Decodes the image at its stored bit depth, because libpng is slow to widen 8 bits to 16.

        Args:
            crop_fn: Applied to the uint8 or uint16 pixels [H, W, 3], so that only its result is converted to float.

        Returns:
            float32 [h, w, 3] in 0..1.
        """

        def decode_pixels(dtype: tf.DType) -> tf.Tensor:
            pixels = tf.io.decode_png(self.content, channels=3, dtype=dtype)
            return tf.cast(crop_fn(pixels), tf.float32) / dtype.max

        is_16_bit = tf.strings.substr(self.content, _PNG_BIT_DEPTH_OFFSET, 1) == bytes([16])
        return tf.cond(is_16_bit, lambda: decode_pixels(tf.uint16), lambda: decode_pixels(tf.uint8))


def _encode_floats(array: np.ndarray) -> bytes:
    return array.astype("<f4", copy=False).tobytes()


def serialize_record(name: str, pair: FlowPair, triplets: np.ndarray) -> bytes:
    """Serializes a pair deterministically.

    Args:
        name: The pair's name.
        pair: A pair with uint8 or uint16 images.
        triplets: float32 [N, 3, 2], as in `Record`.

    Returns:
        A serialized tf.train.Example.
    """
    ground_truth = pair.ground_truth
    occluded = ground_truth.valid & ~ground_truth.compute_visible_mask()
    bit_mask = ground_truth.valid * np.uint8(_VALID_BIT) + occluded * np.uint8(_OCCLUDED_BIT)
    features = {
        "name": name.encode(errors="replace"),
        # Decompression would dominate the cost of a training sample, and would save only a sixth of the record.
        "first": images.encode_image(pair.image1, options=images.UNCOMPRESSED_PNG_OPTIONS),
        "second": images.encode_image(pair.image2, options=images.UNCOMPRESSED_PNG_OPTIONS),
        "flow": _encode_floats(ground_truth.flow),
        "mask": images.encode_image(bit_mask),
        "triplets": _encode_floats(triplets),
    }
    if pair.previous_flow is not None:
        features["earlier"] = _encode_floats(pair.previous_flow)
    example = tf.train.Example()
    for key, value in features.items():
        example.features.feature[key].bytes_list.value.append(value)
    return bytes(example.SerializeToString(deterministic=True))


def parse_record_lazily(serialized_record: tf.Tensor) -> Record[EncodedPng]:
    """Parses a string scalar into a record whose images are not decoded yet."""

    def parse_feature(key: str, *, default: str | None = None) -> tf.Tensor:
        # Each feature has its own op, so that a graph copies only the features that it uses.
        spec = tf.io.FixedLenFeature((), tf.string, default_value=default)
        return tf.io.parse_single_example(serialized_record, {key: spec})[key]

    flow = tf.io.decode_raw(parse_feature("flow"), tf.float32)
    triplets = tf.io.decode_raw(parse_feature("triplets"), tf.float32)
    previous_flow = tf.io.decode_raw(parse_feature("earlier", default=""), tf.float32)
    bit_mask = tf.io.decode_png(parse_feature("mask"), channels=1)[..., 0]
    height, width = tf.unstack(tf.shape(bit_mask))
    return Record(
        name=parse_feature("name"),
        first=EncodedPng(parse_feature("first")),
        second=EncodedPng(parse_feature("second")),
        flow=tf.reshape(flow, [height, width, 2]),
        valid=tf.bitwise.bitwise_and(bit_mask, _VALID_BIT) > 0,
        occluded=tf.bitwise.bitwise_and(bit_mask, _OCCLUDED_BIT) > 0,
        triplets=tf.reshape(triplets, [-1, 3, 2]),
        earlier=tf.reshape(previous_flow, [-1, width // PREVIOUS_FLOW_STRIDE, 2]),
    )


@disable_autograph
def parse_record(serialized_record: tf.Tensor) -> Record:
    """Parses a string scalar into a record with decoded images."""
    name, png1, png2, *annotations = parse_record_lazily(serialized_record)
    return Record(name, png1.decode_image(), png2.decode_image(), *annotations)


def read_records(folder: PathLike, split: str = "train") -> tf.data.Dataset:
    """Reads one split of a `tfflow convert` output.

    Args:
        folder: The records directory.
        split: "train" or "validation".

    Returns:
        A dataset of `Record`s in stored order.
    """
    paths = [shard.path for shard in find_shards(folder, split)]
    return tf.data.TFRecordDataset(paths).map(parse_record)


def _read_record_offsets(shards: Sequence[Shard]) -> Iterator[tuple[str, int]]:
    """Yields the path and byte offset of each record. It reads only the lengths, and does not verify their checksums.

    A corrupt length gives an offset at which no record starts, so reading that record fails.
    """
    for shard in shards:
        offset = 0
        with to_location(shard.path).open("rb", buffering=0) as file:
            for _ in range(shard.pair_count):
                yield shard.path, offset
                file.seek(offset)
                record_length = int.from_bytes(file.read(_LENGTH_BYTE_COUNT), "little")
                offset = min(offset + _FRAMING_BYTE_COUNT + record_length, shard.byte_count)


@disable_autograph
def _read_record_at_offset(path: tf.Tensor, offset: tf.Tensor) -> tf.data.Dataset:
    variant = tf.raw_ops.TFRecordDatasetV2(filenames=path, compression_type="", buffer_size=0, byte_offsets=offset)
    remaining_records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
    return remaining_records.take(1).apply(tf.data.experimental.assert_cardinality(1))


def read_selected_records(shards: Sequence[Shard], is_selected: Callable[[int], bool]) -> tf.data.Dataset:
    """Reads some records and seeks past the others, unlike `Dataset.shard`, which reads them all.

    Args:
        shards: Shards with full paths.
        is_selected: Receives the index of a record in the concatenation of `shards`.

    Returns:
        A dataset of serialized records.
    """

    def generate_offsets() -> Iterator[tuple[str, int]]:
        for record_index, path_and_offset in enumerate(_read_record_offsets(shards)):
            if is_selected(record_index):
                yield path_and_offset

    signature = (tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int64))
    offsets = tf.data.Dataset.from_generator(generate_offsets, output_signature=signature)
    return offsets.flat_map(_read_record_at_offset)


def _verify_checksums(shard: Shard) -> None:
    try:
        tf.data.TFRecordDataset(shard.path).reduce(0, lambda record_count, _: record_count + 1)
    except tf.errors.DataLossError:
        raise InputError(f"{shard.path}: is corrupt; restore it, or convert the dataset again") from None


@contextlib.contextmanager
def report_corrupt_shards(directories: Sequence[PathLike]) -> Iterator[None]:
    """Translates TensorFlow's checksum error, which names no file, into an `InputError` that names the shard."""
    try:
        yield
    except tf.errors.DataLossError, tf.errors.FailedPreconditionError:
        for directory, split in itertools.product(directories, SPLITS):
            for shard in find_shards(directory, split):
                _verify_checksums(shard)
        raise


def extract_patches(record: Record, *, patch_size: int) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Extracts bilinearly sampled patches around the points of `record.triplets`, replicating the image border.

    Args:
        record: A record with N triplets.
        patch_size: Side of a patch in px.

    Returns:
        The anchor, positive and negative patches, each float32 [N, patch_size, patch_size, 3] in 0..1.
    """
    offsets = sampling.make_coords_grid(patch_size, patch_size) - (patch_size - 1) / 2
    centers = record.triplets[:, :, None, None]
    anchor_patches = sampling.sample_points_unbatched(record.first, centers[:, 0] + offsets)
    positive_patches = sampling.sample_points_unbatched(record.second, centers[:, 1] + offsets)
    negative_patches = sampling.sample_points_unbatched(record.second, centers[:, 2] + offsets)
    return anchor_patches, positive_patches, negative_patches


def read_triplets(folder: PathLike, split: str = "train", size: int = 51) -> tf.data.Dataset:
    """Reads the triplets of one split of a `tfflow convert` output as image patches.

    Args:
        folder: The records directory.
        split: "train" or "validation".
        size: Side of a patch in px.

    Returns:
        A dataset of (anchor, positive, negative) patches, each float32 [size, size, 3] in 0..1.
    """

    @disable_autograph
    def make_patch_dataset(record: Record) -> tf.data.Dataset:
        @disable_autograph
        def extract_batch(triplets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            return extract_patches(record._replace(triplets=triplets), patch_size=size)

        triplet_batches = tf.data.Dataset.from_tensor_slices(record.triplets).batch(_PATCH_BATCH_SIZE)
        return triplet_batches.map(extract_batch).unbatch()

    return read_records(folder, split).flat_map(make_patch_dataset)
