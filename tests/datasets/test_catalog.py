"""Listing and loading of miniature datasets in their official layouts."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tfflow
from tests import samples
from tfflow.datasets.catalog import list_pairs


@pytest.mark.parametrize("dataset", samples.LAYOUTS)
def test_list_pairs_gives_ground_truth_that_warps_image2_onto_image1(tmp_path, dataset):
    write_dataset, pair_count = samples.LAYOUTS[dataset]
    listing = list_pairs(dataset, write_dataset(tmp_path))
    assert len(listing.pairs) == pair_count
    assert listing.skipped == []
    for pair_files in listing.pairs:
        pair = pair_files.load_pair()
        visible_mask = pair.ground_truth.compute_visible_mask()
        warped_image = tfflow.warp(pair.image2, pair.ground_truth.flow)
        assert visible_mask.mean() > 0.4
        assert_array_equal(warped_image[visible_mask], pair.image1[visible_mask])


@pytest.mark.parametrize("dataset", samples.LAYOUTS)
def test_list_pairs_rejects_empty_root_and_describes_layout(tmp_path, dataset):
    (tmp_path / "empty").mkdir()
    with pytest.raises(tfflow.InputError, match=r"expected .*(png|flo|CSV)"):
        list_pairs(dataset, tmp_path / "empty")


@pytest.mark.parametrize("dataset", sorted(samples.LAYOUTS.keys() - {"pairs", "tartanair"}))
def test_list_pairs_suggests_root_when_given_its_parent_or_child(tmp_path, dataset):
    write_dataset, _ = samples.LAYOUTS[dataset]
    root = write_dataset(tmp_path / "dataset")
    for wrong_root in (tmp_path, next(root.iterdir())):
        with pytest.raises(tfflow.InputError, match=f"but {re.escape(str(root))} does"):
            list_pairs(dataset, wrong_root)


def test_list_pairs_skips_incomplete_pair_without_shifting_others(tmp_path):
    samples.write_kitti(tmp_path)
    (tmp_path / "training/image_2/000000_11.png").unlink()
    (tmp_path / "training/flow_occ/000001_10.png").unlink()
    listing = list_pairs("kitti2015", tmp_path)
    assert [pair.image2_path.name for pair in listing.pairs] == ["000001_11.png", "000002_11.png"]
    assert [pair.load_pair().ground_truth.covers_occluded for pair in listing.pairs] == [False, True]
    assert len(listing.skipped) == 1
    assert "000000_11.png" in listing.skipped[0]


def test_tartanair_has_no_ground_truth_at_masked_pixels_from_any_root(tmp_path):
    trajectory_directory = samples.write_tartanair(tmp_path) / "Office/Data_easy/P001"
    for root in (trajectory_directory, *trajectory_directory.parents[:3]):
        for pair_files in list_pairs("tartanair", root).pairs:
            ground_truth = pair_files.load_pair().ground_truth
            assert_array_equal(ground_truth.valid[:, :20], False)
            assert_array_equal(ground_truth.flow[:, :20], 0)
            assert_array_equal(ground_truth.valid[:, 20:], True)
            assert not ground_truth.covers_occluded


def test_tartanair_suggests_trajectory_when_given_flow_directory(tmp_path):
    flow_directory = samples.write_tartanair(tmp_path) / "Office/Data_easy/P001/flow_lcam_front"
    with pytest.raises(tfflow.InputError, match="P001 does"):
        list_pairs("tartanair", flow_directory)


def test_tartanair_rejects_npz_file_without_flow(tmp_path):
    (npz_path,) = samples.write_tartanair(tmp_path).rglob("*.npz")
    np.savez(npz_path, depth=np.zeros(3))
    with pytest.raises(tfflow.InputError, match="flow_fwd"):
        list_pairs("tartanair", npz_path.parents[1]).pairs[0].load_pair()


def test_things_subset_groups_frames_into_scenes_and_reads_occlusion(tmp_path):
    pairs = list_pairs("things_subset", samples.write_things_subset(tmp_path)).pairs
    assert [pair.scene for pair in pairs] == ["train/0000000"] * 2 + ["train/0000002"] * 2
    assert pairs[0].load_pair().ground_truth.occluded.sum() == 20 * 64


def test_spring_keeps_four_vectors_per_pixel(tmp_path):
    ground_truth = list_pairs("spring", samples.write_spring(tmp_path)).pairs[0].load_pair().ground_truth
    assert_array_equal(ground_truth.subpixel_flow[5, 9], [samples.SHIFT, samples.SHIFT, (0, 0), (0, 0)])
    assert_array_equal(np.argwhere(~ground_truth.valid), [[0, 0]])


@pytest.mark.parametrize("subdirectory", [".", "FlyingChairs_release"])
def test_chairs_evaluates_on_official_validation_pairs(tmp_path, subdirectory):
    samples.write_chairs(tmp_path / subdirectory)
    (tmp_path / "FlyingChairs_train_val.txt").write_bytes(b"1\r\n2\r\n1\r\n")
    assert [pair.split for pair in list_pairs("chairs", tmp_path).pairs] == ["train", "validation"]
    assert [pair.name for pair in list_pairs("chairs", tmp_path, for_evaluation=True).pairs] == ["00002"]


def test_chairs_rejects_truncated_split_file(tmp_path):
    (samples.write_chairs(tmp_path) / "FlyingChairs_train_val.txt").write_text("1\n")
    with pytest.raises(tfflow.InputError, match="on line 2"):
        list_pairs("chairs", tmp_path)
