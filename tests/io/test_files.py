"""Atomic writes, directory locks, and the PNG images in records."""

import numpy as np
import pytest

from tests.samples import make_constant_flow
from tfflow.datasets import records
from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.io import files
from tfflow.io.paths import to_location


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_record_round_trip_preserves_pair(monkeypatch, dtype, is_compressed):
    if is_compressed:  # Releases up to 0.2.0 compressed the images.
        monkeypatch.setattr("tfflow.io.images.UNCOMPRESSED_PNG_OPTIONS", ())
    rng = np.random.default_rng(0)
    max_value = np.iinfo(dtype).max
    image1, image2 = rng.integers(0, max_value, (2, 40, 70, 3), dtype, endpoint=True)
    valid_mask, occlusion_mask = rng.random((2, 40, 70)) < 0.5
    ground_truth = GroundTruth(make_constant_flow((3, 0), 40, 70), valid_mask, occlusion_mask)
    serialized = records.serialize_record("pair", FlowPair(image1, image2, ground_truth), np.ones((5, 3, 2)))
    record = records.parse_record(serialized)
    np.testing.assert_array_equal(np.rint(np.asarray(record.first) * max_value), image1)
    np.testing.assert_array_equal(np.rint(np.asarray(record.second) * max_value), image2)
    np.testing.assert_array_equal(record.flow, ground_truth.flow)
    np.testing.assert_array_equal(record.valid, valid_mask)
    is_out_of_bounds = np.arange(70) > 66
    np.testing.assert_array_equal(record.occluded, valid_mask & (occlusion_mask | is_out_of_bounds))


@pytest.mark.parametrize("is_url", [False, True])
def test_create_directory_atomically_leaves_complete_directory_or_none(tmp_path, is_url):
    root = to_location("ram://directories" if is_url else tmp_path)
    with files.create_directory_atomically(root / "1") as directory:
        files.write_bytes(f"{directory}/file", b"complete")
    with pytest.raises(KeyboardInterrupt), files.create_directory_atomically(root / "2") as directory:
        files.write_bytes(f"{directory}/file", b"incomplete")
        raise KeyboardInterrupt
    assert files.list_directory(root) == ["1"]
    assert files.read_bytes(f"{root}/1/file") == b"complete"


def test_lock_directory_keeps_temporary_files_of_another_run_in_bucket():
    directory = to_location("ram://concurrent")
    with files.lock_directory(directory), files.write_atomically(directory / "file") as temporary_path:
        temporary_path.write_bytes(b"complete")
        with files.lock_directory(directory):
            assert temporary_path.exists()
    assert files.read_bytes(directory / "file") == b"complete"
