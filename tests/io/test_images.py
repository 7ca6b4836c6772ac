"""Reading and validation of images."""

import struct
import zlib

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

from tests.samples import make_texture
from tfflow import InputError
from tfflow.io import images
from tfflow.io.frame_sequence import open_frame_sequence
from tfflow.io.frames import to_frame_pair

IMAGE = make_texture(37, 53)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.ppm", "a.bmp", "画像 ü.PNG"])
def test_read_image_returns_rgb(tmp_path, name):
    PIL.Image.fromarray(IMAGE).save(tmp_path / name)
    np.testing.assert_array_equal(images.read_image(tmp_path / name), IMAGE)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_read_image_decodes_grayscale_in_any_png_mode(tmp_path, mode):
    PIL.Image.fromarray(IMAGE[..., 0]).convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png"), IMAGE[..., [0, 0, 0]])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_preserves_16_bit_values(tmp_path, name):
    image16 = IMAGE[..., 0].astype(np.uint16) + 1000
    PIL.Image.fromarray(image16).save(tmp_path / name)
    np.testing.assert_array_equal(images.read_image(tmp_path / name)[..., 1], image16)


def test_read_image_applies_exif_rotation(tmp_path):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(np.rot90(IMAGE)).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(images.read_image(tmp_path / "a.jpg").astype(int), IMAGE, atol=5)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".ppm", ".bmp"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
def test_read_image_rejects_truncated_file(tmp_path, suffix, fraction):
    data = images.encode_image(IMAGE, suffix)
    (tmp_path / f"truncated{suffix}").write_bytes(data[: int(len(data) * fraction)])
    with pytest.raises(InputError, match=r"truncated\..*(empty|truncated)"):
        images.read_image(tmp_path / f"truncated{suffix}")


def make_oversized_png(side):
    """Makes a small PNG file whose header specifies `side` x `side` pixels."""
    data = bytearray(images.encode_image(IMAGE))
    data[16:24] = struct.pack(">ii", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("side", [7000, 30000])
@pytest.mark.parametrize("open_file", [images.read_image, open_frame_sequence])
def test_size_limit_applies_to_image_header(tmp_path, side, open_file):
    (tmp_path / "a.png").write_bytes(make_oversized_png(side))
    with pytest.raises(InputError, match="limit of 40,000,000"):
        open_file(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.full((4, 5), np.nan), "NaN"),
        (np.zeros((3, 40, 50)), "shape"),
        (np.zeros((0, 5, 3)), "shape"),
        (np.zeros((4, 5), complex), "complex"),
        (np.broadcast_to(np.uint8(0), (9000, 9000)), "limit"),
        (None, "shape"),
    ],
)
def test_to_frame_pair_rejects_invalid_array(array, cause):
    with pytest.raises(InputError, match=f"second: .*{cause}"):
        to_frame_pair(IMAGE, array)


def test_to_frame_pair_rejects_different_sizes():
    with pytest.raises(InputError, match="first is 53x37, second is 52x37"):
        to_frame_pair(IMAGE, IMAGE[:, 1:])


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp"])
@pytest.mark.parametrize("frame_count", [1, 2])
def test_is_animation_requires_several_frames(tmp_path, suffix, frame_count):
    path = tmp_path / f"a{suffix}"
    frames = [PIL.Image.fromarray(IMAGE), PIL.Image.fromarray(~IMAGE)]
    frames[0].save(path, save_all=True, append_images=frames[1:frame_count])
    assert images.is_animation(path) == (frame_count > 1)
