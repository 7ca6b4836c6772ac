"""Conversion of datasets into records, and reading them back."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tfflow
from data_prep import convert, shards
from data_prep.config import ConvertConfig
from data_prep.convert import convert_dataset
from data_prep.synthetic.generator import generate_scene
from data_prep.synthetic.scene_types import SceneMode
from tests import samples
from tfflow.datasets.manifest import SPLITS, find_shards, read_manifest
from tfflow.io import files, images
from tfflow.io.paths import to_location

SMALL_CONFIG = ConvertConfig(pair_count=4, height=64, width=96, triplets_per_pair=2000)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "records"


def convert_files(dataset, root, output_directory):
    return convert_dataset(dataset, str(root), str(output_directory), SMALL_CONFIG)


def convert_synthetic(output_directory, config=SMALL_CONFIG):
    return convert_dataset("synthetic", None, str(output_directory), config)


def interrupt_conversion(output_directory, *, module, function_name):
    """Runs a conversion that is interrupted when it calls `function_name` of `module`."""

    def raise_interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, function_name, raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            convert_synthetic(output_directory)


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_all_records(directory):
    return [record for split in SPLITS for record in tfflow.read_records(directory, split)]


def get_record_name(record):
    return record.name.numpy().decode()


def find_first_shard_path(directory):
    return Path(find_shards(directory, "train")[0].path)


@pytest.mark.parametrize("dataset", samples.LAYOUTS)
def test_convert_gives_positives_that_match_their_anchors(tmp_path, output_directory, dataset):
    write_dataset, pair_count = samples.LAYOUTS[dataset]
    manifest = convert_files(dataset, write_dataset(tmp_path / "dataset"), output_directory)
    assert sum(counts["pairs"] for counts in manifest.count_by_split().values()) == pair_count
    assert manifest.displacement_histogram == [0, 2000 * pair_count, 0, 0, 0, 0, 0, 0]
    anchors, positives, negatives = next(iter(tfflow.read_triplets(output_directory, size=1).batch(200)))
    assert_allclose(anchors, positives, atol=1e-6)
    assert np.abs(anchors - negatives).mean() > 0.02


def test_convert_preserves_images_and_excludes_unusable_pixels(tmp_path, output_directory):
    root = samples.write_sintel(tmp_path / "dataset", scenes=("a", "b"), frame_count=2)
    invalid_values_by_column = {30: np.nan, 31: np.inf, 32: 1e10}
    flow = samples.make_constant_flow()
    for column, value in invalid_values_by_column.items():
        flow[:, column] = value
    flo_header = b"PIEH" + np.int32([96, 64]).tobytes()
    for scene in "ab":
        (root / f"training/flow/{scene}/frame_0001.flo").write_bytes(flo_header + flow.tobytes())
    convert_files("sintel", root, output_directory)

    for record in read_all_records(output_directory):
        expected_image = images.read_image(root / "training" / f"{get_record_name(record)}.png")
        assert_allclose(record.first * 255, expected_image, atol=1e-3)
        anchors, positives, negatives = record.triplets.numpy().transpose(1, 0, 2)
        assert anchors[:, 0].min() == 20
        assert anchors[:, 1].max() == 53
        assert_array_equal(np.isin(anchors[:, 0], list(invalid_values_by_column)), False)
        for points in (positives, negatives):
            assert_array_equal(points, np.clip(points, 0, (95, 63)))
        distances = np.linalg.norm(negatives - positives, axis=-1)
        assert 0.999 < distances.min() < 1.5
        assert 7.5 < distances.max() < 8.001


@pytest.mark.parametrize(
    ("scenes", "frame_count", "split_by"), [(("a", "b", "c"), 3, "scene"), (("a",), 4, "frame")], ids=["scene", "frame"]
)
def test_convert_makes_disjoint_splits(tmp_path, output_directory, scenes, frame_count, split_by):
    root = samples.write_sintel(tmp_path / "dataset", scenes=scenes, frame_count=frame_count)
    manifest = convert_files("sintel", root, output_directory)
    key_index = ("pass", "scene", "frame").index(split_by)  # in a record's name

    def read_keys(split):
        records = tfflow.read_records(output_directory, split)
        return {get_record_name(record).split("/")[key_index] for record in records}

    train_keys = read_keys("train")
    validation_keys = read_keys("validation")
    assert manifest.split_by == split_by
    assert validation_keys == set(manifest.held_out)
    assert train_keys
    assert train_keys.isdisjoint(validation_keys)


def test_convert_splits_single_pair_by_region(tmp_path, output_directory):
    manifest = convert_files("kitti2015", samples.write_kitti(tmp_path / "dataset", pair_count=1), output_directory)
    train_record, validation_record = read_all_records(output_directory)
    assert manifest.split_by == "region"
    assert_array_equal(train_record.valid & validation_record.valid, False)
    assert train_record.triplets.numpy()[:, 0, 0].max() < validation_record.triplets.numpy()[:, 0, 0].min()


@pytest.mark.parametrize(("labels", "expected_scene"), [("1 2", "00002"), ("2 1", "00001")])
def test_convert_holds_out_official_chairs_validation_pairs(tmp_path, output_directory, labels, expected_scene):
    root = samples.write_chairs(tmp_path / "dataset")
    (root / "FlyingChairs_train_val.txt").write_text(labels.replace(" ", "\n"))
    manifest = convert_files("chairs", root, output_directory)
    assert manifest.held_out == [expected_scene]
    assert manifest.count_by_split()["train"]["pairs"] == 1


def test_convert_output_is_determined_by_seed(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 0)):  # Other tests have cached the textures of seed 0.
        convert_synthetic(tmp_path / name, ConvertConfig(seed=seed, pair_count=12, height=32, width=64))
    assert read_file_contents(tmp_path / "a") == read_file_contents(tmp_path / "b")
    assert read_file_contents(tmp_path / "a") != read_file_contents(tmp_path / "c")
    manifest = json.loads((tmp_path / "a/manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["seed"] == 1
    assert manifest["counts"]["validation"]["pairs"] == 2


def test_convert_command_generates_extended_scenes(output_directory, run_cli):
    size_flags = samples.format_flags({"pairs": 4, "height": 32, "width": 48})
    run_cli("convert", "--dataset=synthetic", "--extended", *size_flags, f"--output={output_directory}")
    records = read_all_records(output_directory)
    assert len(records) == 4
    for record in records:
        expected = generate_scene(seed=0, index=int(get_record_name(record)), size=(32, 48), mode=SceneMode.EXTENDED)
        assert_array_equal(record.flow, expected.ground_truth.flow)


def test_convert_textures_scenes_with_unlabeled_images(tmp_path, output_directory):
    red_image = samples.make_texture(80, 120) * np.uint8([1, 0, 0])
    for name in ("a.jpg", "b.PNG"):
        images.write_image(tmp_path / "dataset" / name, red_image)
    manifest = convert_files("images", tmp_path / "dataset", output_directory)
    assert manifest.split_by == "scene"
    for record in read_all_records(output_directory):
        red, green, _ = record.first.numpy().mean(axis=(0, 1))
        assert red > green + 0.05


def test_convert_command_skips_and_reports_incomplete_and_corrupt_pairs(tmp_path, output_directory, run_cli):
    root = samples.write_kitti(tmp_path / "dataset", pair_count=5)
    (root / "training/image_2/000001_11.png").unlink()
    (root / "training/image_2/000002_10.png").write_bytes(b"\x89PNG")
    output = run_cli(
        "convert", "--dataset=kitti2015", f"--root={root}", f"--output={output_directory}", "--validation_share=0.5"
    )
    assert "skipped 2 pairs" in output.err
    assert "000001_11.png" in output.err
    assert "000002_10.png" in output.err
    assert len(read_all_records(output_directory)) == 3


def test_convert_restarts_after_interrupt(tmp_path):
    interrupt_conversion(tmp_path / "restarted", module=shards, function_name="sample_triplets")
    with pytest.raises(tfflow.InputError, match="not a finished"):
        read_manifest(tmp_path / "restarted")
    convert_synthetic(tmp_path / "restarted")
    convert_synthetic(tmp_path / "expected")
    assert read_file_contents(tmp_path / "restarted") == read_file_contents(tmp_path / "expected")


def test_convert_keeps_shards_of_unfinished_conversion_in_bucket():
    url = "ram://unfinished"
    interrupt_conversion(url, module=convert, function_name="write_manifest")
    with pytest.raises(tfflow.InputError, match="may still be running"):
        convert_synthetic(url, dataclasses.replace(SMALL_CONFIG, seed=1))
    interrupt_conversion(url, module=shards, function_name="sample_triplets")
    assert len(files.list_visible_names(to_location(url))) == 2
    convert_synthetic(url)
    assert find_shards(url, "train")[0].pair_count == 3


def test_convert_treats_option_missing_from_unfinished_plan_as_default():
    url = "ram://plan_without_extended"
    interrupt_conversion(url, module=shards, function_name="sample_triplets")
    plan_path = to_location(url) / ".tfflow-unfinished.json"
    plan = files.read_json(plan_path)
    del plan["configuration"]["extended"]
    files.write_json(plan_path, plan)
    with pytest.raises(tfflow.InputError, match="contains a different conversion"):
        convert_synthetic(url, dataclasses.replace(SMALL_CONFIG, extended=True))
    assert convert_synthetic(url).count_by_split()["train"]["pairs"] == 3


def test_convert_rejects_directory_with_finished_records(records_directory):
    with pytest.raises(tfflow.InputError, match="finished records"):
        convert_synthetic(records_directory)


@pytest.mark.parametrize("file_name", ["notes.txt", "train-00000-of-00001.tfrecord"])
def test_convert_rejects_and_preserves_unrelated_files(tmp_path, file_name):
    (tmp_path / file_name).write_text("user data")
    with pytest.raises(tfflow.InputError, match=f"contains other files, such as {file_name}"):
        convert_synthetic(tmp_path)
    assert read_file_contents(tmp_path) == {file_name: b"user data"}


def test_convert_rejects_non_utf8_output_path(tmp_path):
    with pytest.raises(tfflow.InputError, match="is not UTF-8"):
        convert_synthetic(tmp_path / "caf\udce9")


def test_inspect_and_train_commands_name_corrupt_shard(tmp_path, output_directory, run_cli_expecting_error):
    convert_synthetic(output_directory)
    shard_path = find_first_shard_path(output_directory)
    content = bytearray(shard_path.read_bytes())
    content[5000:5100] = bytes(100)
    shard_path.write_bytes(content)
    inspect_error = run_cli_expecting_error("inspect", output_directory, f"--output={tmp_path / 'sheet.png'}")
    train_error = run_cli_expecting_error(
        "train", f"--data={output_directory}", f"--workdir={tmp_path / 'run'}", "--nopanels"
    )
    assert f"{shard_path}: is corrupt" in inspect_error
    assert f"{shard_path}: is corrupt" in train_error


def test_find_shards_rejects_truncated_shard(output_directory):
    convert_synthetic(output_directory)
    shard_path = find_first_shard_path(output_directory)
    shard_path.write_bytes(shard_path.read_bytes()[:-9])
    with pytest.raises(tfflow.InputError, match=f"{shard_path.name}: is truncated"):
        find_shards(output_directory, "train")


def test_read_manifest_rejects_newer_format_version(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(tfflow.InputError, match="format version 2"):
        read_manifest(tmp_path)


def test_inspect_command_draws_stored_patches(tmp_path, output_directory, run_cli):
    convert_files("kitti2015", samples.write_kitti(tmp_path / "dataset"), output_directory)
    run_cli("inspect", output_directory, f"--output={tmp_path / 'sheet.png'}")
    sheet = images.read_image(tmp_path / "sheet.png").astype(int)
    anchor, positive, negative = (sheet[60:62, left + 50 : left + 52] for left in (10, 113, 216))  # patch centers
    assert_allclose(anchor, positive, atol=1, rtol=0)
    assert np.abs(anchor - negative).max() > 1
