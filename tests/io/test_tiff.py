"""Reading of TIFF images and stacks."""

import numpy as np
import PIL.Image
import pytest
import tifffile

from tests.io.video_samples import truncate_file
from tests.samples import make_texture, make_translating_frames
from tfflow import InputError
from tfflow.io import images
from tfflow.io.frame_sequence import open_frame_sequence

IMAGE = make_texture(37, 53)
ORIENTATION_TAG = 274
GRAY_IMAGE = IMAGE[..., 0]
STACK = np.stack(make_translating_frames(5, 20, 30))[..., 0]


def read_gray_frames(path, *, start=0):
    return [frame.pixels[..., 0] for _, frame in open_frame_sequence(path).read_frames(start)]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "i4", "u4", ">u2"])
@pytest.mark.parametrize("compression", [None, "lzw"])
def test_read_pixels_preserves_grayscale_values_of_any_dtype(tmp_path, dtype, compression):
    tifffile.imwrite(tmp_path / "a.tif", GRAY_IMAGE.astype(dtype), compression=compression)
    np.testing.assert_array_equal(images.read_pixels(tmp_path / "a.tif"), GRAY_IMAGE)
    np.testing.assert_array_equal(images.read_mask(tmp_path / "a.tif"), GRAY_IMAGE > 0)
    assert np.corrcoef(images.read_image(tmp_path / "a.tif")[..., 2].ravel(), GRAY_IMAGE.ravel())[0, 1] > 0.99999


@pytest.mark.parametrize("is_planar", [False, True])
def test_read_image_ignores_alpha(tmp_path, is_planar):
    rgba = np.dstack([IMAGE, GRAY_IMAGE[::-1]])
    layout = {"planarconfig": "separate"} if is_planar else {}
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(rgba, 2, 0) if is_planar else rgba, photometric="rgb", **layout)
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), IMAGE)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("P", "tiff_lzw"),
        ("CMYK", "raw"),
        ("LA", "packbits"),
        ("1", "group4"),
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "raw"),
    ],
)
def test_read_image_matches_pillow_for_other_color_modes(tmp_path, mode, compression):
    image = PIL.Image.fromarray(IMAGE).convert(mode)
    image.save(tmp_path / "a.tif", compression=compression)
    with PIL.Image.open(tmp_path / "a.tif") as saved:
        reference = saved if compression == "jpeg" else image
        expected = np.asarray(reference.convert("RGB"))
    assert np.corrcoef(images.read_image(tmp_path / "a.tif").ravel(), expected.ravel())[0, 1] > 0.995


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_applies_tiff_orientation_like_exif(tmp_path, orientation):
    exif = PIL.Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    PIL.Image.fromarray(IMAGE).save(tmp_path / "a.png", exif=exif)
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, extratags=[(ORIENTATION_TAG, "H", 1, orientation)])
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.tif"), images.read_image(tmp_path / "a.png"))


@pytest.mark.parametrize(
    "options", [{}, {"bigtiff": True}, {"kind": "imagej"}, {"kind": "imagej", "truncate": True}, {"kind": "ome"}]
)
def test_open_frame_sequence_reads_pages_as_frames(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.TIF", STACK, **options, metadata={"axes": "TYX"})
    np.testing.assert_array_equal(read_gray_frames(tmp_path / "a.TIF"), STACK)
    np.testing.assert_array_equal(read_gray_frames(tmp_path / "a.TIF", start=3), STACK[3:])
    with pytest.raises(InputError, match="has 5 pages"):
        images.read_image(tmp_path / "a.TIF")


def test_open_frame_sequence_expands_pages_in_directory_without_thumbnails(tmp_path):
    tifffile.imwrite(tmp_path / "9.tif", STACK[:2])
    with tifffile.TiffWriter(tmp_path / "10.tif") as file:
        file.write(STACK[2])
        file.write(STACK[2, ::4, ::4], subfiletype=1)
    tifffile.imwrite(tmp_path / "11.tif", STACK[3:])
    np.testing.assert_array_equal(read_gray_frames(tmp_path), STACK)
    np.testing.assert_array_equal(read_gray_frames(tmp_path, start=1), STACK[1:])


@pytest.mark.parametrize("fraction", [0.3, 0.7, 0.99])
def test_open_frame_sequence_rejects_truncated_stack(tmp_path, fraction):
    pages = list(map(PIL.Image.fromarray, STACK))
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    path = truncate_file(tmp_path / "a.tif", fraction=fraction)
    with pytest.raises(InputError, match=r": is .*truncated"):
        read_gray_frames(path)


def test_tiff_reader_distinguishes_truncated_contiguous_stack_from_single_image(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, kind="imagej", truncate=True, metadata={"axes": "TYX"})
    PIL.Image.fromarray(STACK[0]).save(tmp_path / "single.tif", description=tifffile.tiffcomment(path))
    np.testing.assert_array_equal(images.read_image(tmp_path / "single.tif")[..., 0], STACK[0])
    path = truncate_file(path, fraction=0.7)
    with pytest.raises(InputError, match=r": is .*truncated"):
        read_gray_frames(path)


@pytest.mark.parametrize("kind", ["shaped", "imagej", "ome"])
@pytest.mark.parametrize("axes", ["TCYX", "TZYX", "ZYX", "CYX"])
def test_open_frame_sequence_rejects_axes_other_than_time(tmp_path, kind, axes):
    data = np.stack([STACK] * 2, axis=1) if len(axes) == 4 else STACK
    tifffile.imwrite(tmp_path / "a.tif", data, kind=kind, photometric="minisblack", metadata={"axes": axes})
    with pytest.raises(InputError, match=rf"has axes {axes} \(\w+=5, "):
        open_frame_sequence(tmp_path / "a.tif")


def test_open_frame_sequence_rejects_two_unlabeled_axes(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([STACK] * 2, axis=1), photometric="minisblack")
    with pytest.raises(InputError, match="has axes QQYX"):
        open_frame_sequence(tmp_path / "a.tif")


@pytest.mark.parametrize("kind", ["shaped", "ome"])
def test_open_frame_sequence_rejects_several_positions(tmp_path, kind):
    with tifffile.TiffWriter(tmp_path / "a.tif", kind=kind) as writer:
        writer.write(STACK, metadata={"axes": "TYX"})
        writer.write(STACK, metadata={"axes": "TYX"})
    with pytest.raises(InputError, match=r"has 2 series.* TYX"):
        open_frame_sequence(tmp_path / "a.tif")


@pytest.mark.parametrize("kind", ["shaped", "imagej", "ome"])
def test_open_frame_sequence_ignores_axes_of_size_one(tmp_path, kind):
    tifffile.imwrite(tmp_path / "a.tif", STACK[:, None, None], kind=kind, metadata={"axes": "TZCYX"})
    np.testing.assert_array_equal(read_gray_frames(tmp_path / "a.tif"), STACK)


def write_pages(path, *, bigtiff=False, **options):
    with tifffile.TiffWriter(path, bigtiff=bigtiff) as writer:
        for frame in [*STACK, *STACK]:
            writer.write(frame, **{"metadata": None} | options)
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"metadata": {}},
        {"metadata": {"axes": "YX"}},
        {"description": "ImageJ=1.54f\nimages=10\nslices=10\nloop=false\n"},
        {"description": "state.acq.numberOfChannelsSave=1\rstate.acq.numberOfZSlices=1\r"},
        {"description": "scanimage.SI.hChannels.channelSave = 2\n"},
        {"software": "SI.hChannels.channelSave = 1\nSI.hStackManager.numSlices = 1\n", "bigtiff": True},
    ],
)
def test_open_frame_sequence_reads_pages_of_one_time_series(tmp_path, options):
    np.testing.assert_array_equal(read_gray_frames(write_pages(tmp_path / "a.tif", **options)), [*STACK, *STACK])


@pytest.mark.parametrize(
    ("description", "axes"),
    [
        ("state.acq.numberOfChannelsSave=2\r", "TCYX"),
        ("state.acq.numberOfZSlices=5\r", "ZTYX"),
        ("scanimage.SI.hChannels.channelSave = [1;2]\n", "TCYX"),
    ],
)
def test_open_frame_sequence_rejects_scanimage_channels_and_slices(tmp_path, description, axes):
    with pytest.raises(InputError, match=f"has axes {axes}"):
        open_frame_sequence(write_pages(tmp_path / "a.tif", description=description))


@pytest.mark.parametrize("fraction", [0.65, 0.8, 0.99])
def test_open_frame_sequence_rejects_truncated_scanimage_file(tmp_path, fraction):
    path = write_pages(tmp_path / "a.tif", description="state.acq.numberOfFrames=10\r")
    path = truncate_file(path, fraction=fraction)
    with pytest.raises(InputError, match=r": is .*truncated"):
        read_gray_frames(path)


def test_open_frame_sequence_orders_ome_pages_by_time(tmp_path):
    planes = "".join(f'<TiffData IFD="{index}" FirstT="{9 - index}" PlaneCount="1"/>' for index in range(10))
    sizes = 'SizeX="30" SizeY="20" SizeZ="1" SizeC="1" SizeT="10"'
    pixels = f'<Pixels DimensionOrder="XYCZT" Type="uint8" {sizes}>{planes}</Pixels>'
    path = write_pages(tmp_path / "a.tif", description=f'<?xml version="1.0"?><OME><Image>{pixels}</Image></OME>')
    np.testing.assert_array_equal(read_gray_frames(path), [*STACK, *STACK][::-1])


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_read_image_rejects_animation(tmp_path, name):
    pages = list(map(PIL.Image.fromarray, STACK))
    pages[0].save(tmp_path / name, save_all=True, append_images=pages[1:])
    with pytest.raises(InputError, match="is an animation"):
        images.read_image(tmp_path / name)
