"""Reading and writing of flow files."""

import io
import struct
import subprocess
import sys

import cv2
import h5py
import numpy as np
import pytest

from tests.samples import make_constant_flow
from tfflow import InputError, read_flow, write_flow
from tfflow.io.images import write_image


@pytest.mark.parametrize("suffix", [".flo", ".png", ".pfm", ".npy", ".flo5", ".FLO"])
@pytest.mark.parametrize("seed", range(3))
def test_flow_round_trip_preserves_vectors_and_valid_mask(tmp_path, suffix, seed):
    rng = np.random.default_rng(seed)
    flow = rng.integers(-32768, 32768, (*rng.integers(1, 20, 2), 2)) / 64
    valid = rng.random(flow.shape[:2]) < 0.7
    write_flow(tmp_path / f"поток{suffix}", flow, valid)
    actual_flow, valid_mask = read_flow(tmp_path / f"поток{suffix}")
    assert actual_flow.dtype == np.float32
    np.testing.assert_array_equal(valid_mask, valid)
    np.testing.assert_array_equal(actual_flow, flow * valid[..., None])


def test_write_flow_matches_opencv_flo_reader(tmp_path):
    flow = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
    write_flow(tmp_path / "a.flo", flow)
    np.testing.assert_array_equal(cv2.readOpticalFlow(str(tmp_path / "a.flo")), flow)


def test_read_flow_decodes_kitti_png(tmp_path):
    rgb = np.array([[(32832, 32640, 1), (32768, 32768, 1), (40000, 40000, 0)]], np.uint16)
    cv2.imwrite(str(tmp_path / "a.png"), rgb[..., ::-1])
    flow, valid = read_flow(tmp_path / "a.png")
    np.testing.assert_array_equal(flow, [[[1, -2], [0, 0], [0, 0]]])
    np.testing.assert_array_equal(valid, [[True, True, False]])


@pytest.mark.parametrize("dx", [600, 512, -512.1])
def test_write_flow_rejects_vectors_outside_kitti_range(tmp_path, dx):
    with pytest.raises(InputError, match="512"):
        write_flow(tmp_path / "a.png", make_constant_flow((dx, 0)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("scale", "byte_order"), [(b"-1.0", "<"), (b"1.0", ">")])
def test_read_flow_flips_pfm_rows(tmp_path, scale, byte_order):
    bottom_up_rows = struct.pack(f"{byte_order}6f", 3, 4, 0, 1, 2, 0)
    (tmp_path / "a.pfm").write_bytes(b"PF\n1 2\n" + scale + b"\n" + bottom_up_rows)
    flow, _ = read_flow(tmp_path / "a.pfm")
    np.testing.assert_array_equal(flow, [[[1, 2]], [[3, 4]]])


def test_read_flow_marks_nan_infinity_and_sentinel_invalid(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[(np.nan, 0), (0, np.inf), (1e10, 1e10), (1, 2)]]))
    flow, valid = read_flow(tmp_path / "a.npy")
    np.testing.assert_array_equal(valid, [[False, False, False, True]])
    assert np.isfinite(flow).all()


def make_npy_header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("oversized.flo", b"PIEH" + struct.pack("<ii", 2**30, 2**30) + bytes(16)),
        ("negative.flo", b"PIEH" + struct.pack("<ii", -1, -2) + bytes(16)),
        ("oversized.pfm", b"PF\n999999 999999\n-1\n" + bytes(24)),
        ("oversized.npy", make_npy_header((10**6, 10**6, 2)) + bytes(16)),
        *((f"empty{suffix}", b"") for suffix in (".flo", ".pfm", ".npy", ".png", ".flo5")),
        ("flow.txt", b"1 2"),
    ],
)
def test_read_flow_rejects_corrupt_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=name):
        read_flow(tmp_path / name)


def test_read_flow_rejects_pickled_npy(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"u": 1}]))
    with pytest.raises(InputError, match="numbers"):
        read_flow(tmp_path / "a.npy")


def test_read_flow_decodes_tartanair_png(tmp_path):
    rgb = np.full((4, 6, 3), (0, 2**15 - 96, 2**15 + 160), np.uint16)
    rgb[0, :3, 0] = 1, 100, 200
    write_image(tmp_path / "tartan.png", rgb)
    flow, valid = read_flow(tmp_path / "tartan.png")
    np.testing.assert_array_equal(np.argwhere(~valid), [[0, 2]])
    np.testing.assert_array_equal(flow[valid], [(2.5, -1.5)] * 23)


def test_read_flow_rejects_png_without_mask_channel(tmp_path):
    write_image(tmp_path / "photo.png", np.random.default_rng(0).integers(0, 2**16, (4, 6, 3), np.uint16))
    with pytest.raises(InputError, match="is not KITTI's flow or TartanAir's"):
        read_flow(tmp_path / "photo.png")


def test_write_flow_uses_spring_flo5_layout(tmp_path):
    write_flow(tmp_path / "valid.flo5", np.full((4, 6, 2), (1.5, -2)))
    with h5py.File(tmp_path / "valid.flo5") as file:
        np.testing.assert_array_equal(file["flow"][()], make_constant_flow((1.5, -2), 4, 6), strict=True)


def test_read_flow_rejects_truncated_external_and_oversized_flo5(tmp_path):
    write_flow(tmp_path / "valid.flo5", np.full((4, 6, 2), (1.5, -2)))
    (tmp_path / "truncated.flo5").write_bytes((tmp_path / "valid.flo5").read_bytes()[:-9])
    with h5py.File(tmp_path / "link.flo5", "w") as file:
        file["flow"] = h5py.ExternalLink(tmp_path / "valid.flo5", "flow")
    with h5py.File(tmp_path / "external.flo5", "w") as file:
        file.create_dataset("flow", (2, 2, 2), "f4", external=str(tmp_path / "valid.flo5"))
    with h5py.File(tmp_path / "oversized.flo5", "w") as file:
        file.create_dataset("flow", (60_000, 60_000, 2), "f4", chunks=True)
    for name in ("truncated", "link", "external", "oversized"):
        with pytest.raises(InputError, match="exceeds the limit" if name == "oversized" else "not a complete .flo5"):
            read_flow(tmp_path / f"{name}.flo5")


def test_read_flow_error_on_corrupt_flo5_allows_clean_exit(tmp_path):
    (tmp_path / "corrupt.flo5").write_bytes(b"\x89HDF\r\n\x1a\n")
    code = """
import gc, tfflow
try:
    tfflow.read_flow("corrupt.flo5")
except tfflow.InputError:
    gc.freeze()
    raise SystemExit(3)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 3


def test_read_flow_rejects_a_png_with_vectors_and_an_empty_mask(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 2**16, (4, 6, 3), np.uint16)
    rgb[..., 2] = 0  # Kubric writes this, with a different flow scale.
    write_image(tmp_path / "a.png", rgb)
    with pytest.raises(InputError, match="blue mask is all zero"):
        read_flow(tmp_path / "a.png")


@pytest.mark.parametrize("level", [0, 2**15])
def test_read_flow_accepts_a_kitti_png_without_valid_vectors(tmp_path, level):
    write_image(tmp_path / "a.png", np.full((4, 6, 3), (level, level, 0), np.uint16))
    _, valid = read_flow(tmp_path / "a.png")
    assert not valid.any()
