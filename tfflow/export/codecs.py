"""Image decoding and .flo encoding inside a graph, where OpenCV cannot run."""

import tensorflow as tf

from tfflow.io.flow_files import FLO_MAGIC
from tfflow.io.limits import MAX_PIXELS, MAX_SIDE

_PNG_MAGIC = b"\x89PNG"
_JPEG_MAGIC = b"\xff\xd8"
_PNG_HEADER_BYTES = 24
_PNG_SIZE_OFFSETS = [16, 20]
_UINT16_PER_UINT8 = 257

_EXIF_MAX_BYTES = 2**16
_EXIF_MAGIC = 42
_EXIF_ENTRY_BYTES = 12
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = [5, 6, 7, 8]
_FLIPPED_Y_ORIENTATIONS = [3, 4, 7, 8]
_FLIPPED_X_ORIENTATIONS = [2, 3, 6, 7]

_BMP_MAX_HEADER_BYTES = 2048  # with the palette
_BMP_FILE_HEADER_BYTES = 14
_BMP_MIN_INFO_HEADER_BYTES = 40
_BMP_SIZE_OFFSETS = [18, 22]
_BMP_BIT_DEPTH_OFFSET = 28
_BMP_COMPRESSION_OFFSET = 30
_BMP_MASK_OFFSETS = [54, 58, 62]
_BMP_UNCOMPRESSED = 0
_BMP_BITFIELDS = 3
_BMP_RGB_MASKS = (0xFF0000, 0xFF00, 0xFF)


def assert_valid_size(size: tf.Tensor) -> tf.Operation:
    """Returns an op that fails the request if an image of `size` (two integers, in px) is empty or too large."""
    sides = tf.abs(tf.cast(size, tf.int64))
    has_valid_sides = (tf.reduce_min(sides) > 0) & (tf.reduce_max(sides) <= MAX_SIDE)
    message = f"an image must have 1 to {MAX_PIXELS:,} pixels and at most {MAX_SIDE:,} per side; got"
    return tf.Assert(has_valid_sides & (tf.reduce_prod(sides) <= MAX_PIXELS), [message, size])


def _read_header(data: tf.Tensor, *, byte_count: int) -> tf.Tensor:
    """Returns the first bytes of the string `data` as int64 [byte_count], padded with zeros."""
    prefix = tf.strings.substr(data, 0, byte_count)
    return tf.cast(tf.io.decode_raw(prefix, tf.uint8, fixed_length=byte_count), tf.int64)


def _read_uints(
    header: tf.Tensor, offsets: object, *, byte_count: int, big_endian: bool | tf.Tensor = False
) -> tf.Tensor:
    """Returns the unsigned integers at the byte `offsets` of `header`, as int64 in the shape of `offsets`."""
    indices = tf.convert_to_tensor(offsets, tf.int64)[..., None] + tf.range(byte_count, dtype=tf.int64)
    byte_values = tf.gather(header, tf.minimum(indices, tf.size(header, tf.int64) - 1))
    factors = [256**index for index in range(byte_count)]
    big_endian_factors = tf.constant(factors[::-1], tf.int64)  # reversing a tensor by slicing fails in Grappler
    little_endian_factors = tf.constant(factors, tf.int64)
    return tf.reduce_sum(byte_values * tf.where(big_endian, big_endian_factors, little_endian_factors), axis=-1)


def _read_exif_orientation(data: tf.Tensor, marker: bytes) -> tf.Tensor:
    """Returns the orientation in the EXIF block that follows `marker` in the file `data`, or 0 if there is none."""
    block = tf.strings.split(tf.strings.join([data, marker]), marker, maxsplit=1)[1]
    exif = _read_header(block, byte_count=_EXIF_MAX_BYTES)
    big_endian = tf.strings.substr(block, 0, 2) == "MM"

    def read_uint16(offsets: object) -> tf.Tensor:
        return _read_uints(exif, offsets, byte_count=2, big_endian=big_endian)

    table_offset = _read_uints(exif, 4, byte_count=4, big_endian=big_endian)
    entry_offsets = table_offset + 2 + _EXIF_ENTRY_BYTES * tf.range(read_uint16(table_offset))
    is_orientation = (read_uint16(entry_offsets) == _EXIF_ORIENTATION_TAG) & (read_uint16(2) == _EXIF_MAGIC)
    return tf.reduce_sum(read_uint16(entry_offsets + 8) * tf.cast(is_orientation, tf.int64))


def _apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    is_transposed = tf.reduce_any(orientation == _TRANSPOSED_ORIENTATIONS)
    is_flipped_y = tf.reduce_any(orientation == _FLIPPED_Y_ORIENTATIONS)
    is_flipped_x = tf.reduce_any(orientation == _FLIPPED_X_ORIENTATIONS)
    image = tf.transpose(image, tf.where(is_transposed, [1, 0, 2], [0, 1, 2]))
    image = tf.reverse(image, tf.boolean_mask([0, 1], [is_flipped_y, is_flipped_x]))
    return tf.ensure_shape(image, [None, None, 3])


def _decode_png(data: tf.Tensor) -> tf.Tensor:
    header = _read_header(data, byte_count=_PNG_HEADER_BYTES)
    size = _read_uints(header, _PNG_SIZE_OFFSETS, byte_count=4, big_endian=True)
    with tf.control_dependencies([assert_valid_size(size)]):
        image = tf.cast(tf.io.decode_png(data, channels=3, dtype=tf.uint16), tf.float32) / _UINT16_PER_UINT8
        return _apply_orientation(image, _read_exif_orientation(data, b"eXIf"))


def _decode_jpeg(data: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([assert_valid_size(tf.io.extract_jpeg_shape(data)[:2])]):
        # This DCT method gives OpenCV's pixels; the default differs by up to 18 levels.
        image = tf.io.decode_jpeg(data, channels=3, dct_method="INTEGER_ACCURATE")
    return tf.cast(_apply_orientation(image, _read_exif_orientation(data, b"Exif\0\0")), tf.float32)


def _decode_bmp(data: tf.Tensor) -> tf.Tensor:
    """Applies the palette and rejects compressed files, neither of which TensorFlow's decoder does."""
    header = _read_header(data, byte_count=_BMP_MAX_HEADER_BYTES)
    info_header_bytes = _read_uints(header, _BMP_FILE_HEADER_BYTES, byte_count=4)
    compression = _read_uints(header, _BMP_COMPRESSION_OFFSET, byte_count=4)
    bit_depth = _read_uints(header, _BMP_BIT_DEPTH_OFFSET, byte_count=2)
    has_rgb_masks = tf.reduce_all(_read_uints(header, _BMP_MASK_OFFSETS, byte_count=4) == _BMP_RGB_MASKS)
    is_uncompressed = (compression == _BMP_UNCOMPRESSED) | ((compression == _BMP_BITFIELDS) & has_rgb_masks)
    has_supported_header = (info_header_bytes >= _BMP_MIN_INFO_HEADER_BYTES) & tf.reduce_any(bit_depth == [8, 24, 32])

    # Each assertion depends on the previous one, so that the first cause is the one reported.
    format_check = tf.Assert(tf.strings.substr(data, 0, 2) == "BM", ["an image must be a PNG, JPEG or BMP file"])
    with tf.control_dependencies([format_check]):
        message = "a BMP file must be uncompressed, with 8, 24 or 32 bits per pixel"
        encoding_check = tf.Assert(is_uncompressed & has_supported_header, [message])
    with tf.control_dependencies([encoding_check]):
        size_check = assert_valid_size(tf.cast(_read_uints(header, _BMP_SIZE_OFFSETS, byte_count=4), tf.int32))
    with tf.control_dependencies([size_check]):
        image = tf.cast(tf.io.decode_bmp(data, channels=3), tf.int64)

    entry_offsets = _BMP_FILE_HEADER_BYTES + info_header_bytes + 4 * tf.range(256, dtype=tf.int64)
    palette = _read_uints(header, entry_offsets[:, None] + [2, 1, 0], byte_count=1)  # entries are stored as BGR0
    return tf.cast(tf.cond(bit_depth == 8, lambda: tf.gather(palette, image[..., 0]), lambda: image), tf.float32)


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def decode_image(data: tf.Tensor) -> tf.Tensor:
    """Decodes an image file, after checking the size in its header.

    Args:
        data: String [], the bytes of a PNG (8 or 16 bit), JPEG or BMP file.

    Returns:
        Float32 [H, W, 3], RGB in 0..255, with the EXIF orientation applied.
    """
    is_png = tf.strings.substr(data, 0, len(_PNG_MAGIC)) == _PNG_MAGIC
    is_jpeg = tf.strings.substr(data, 0, len(_JPEG_MAGIC)) == _JPEG_MAGIC

    def decode_jpeg_or_bmp() -> tf.Tensor:
        return tf.cond(is_jpeg, lambda: _decode_jpeg(data), lambda: _decode_bmp(data))

    return tf.cond(is_png, lambda: _decode_png(data), decode_jpeg_or_bmp)


def encode_flo(flow: tf.Tensor) -> tf.Tensor:
    """Encodes a flow in the Middlebury .flo format.

    Args:
        flow: Float32 [H, W, 2], in px.

    Returns:
        String [], the bytes of the file.
    """
    header = [int.from_bytes(FLO_MAGIC, "little"), tf.shape(flow)[1], tf.shape(flow)[0]]
    words = tf.concat([header, tf.bitcast(tf.reshape(flow, [-1]), tf.int32)], axis=0)
    byte_count = 4 * tf.size(words)
    # A serialized tensor ends in its raw bytes, which no other op returns.
    return tf.strings.substr(tf.io.serialize_tensor(words), -byte_count, byte_count)
