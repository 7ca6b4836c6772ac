import dataclasses
import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tfflow
from data_prep.triplets import sample_triplets
from tests import samples
from tfflow.cli.train import parse_data_flag
from tfflow.datasets.manifest import find_shards
from tfflow.datasets.pair import FlowPair, GroundTruth
from tfflow.training.config import TrainConfig
from tfflow.training.input_pipeline import make_training_dataset, make_validation_dataset
from tfflow.training.scenes import SceneSource, open_scene_source
from tfflow.training.workers import WorkerPool

CONFIG = TrainConfig(
    epoch_count=1, steps_per_epoch=6, pairs_per_step=2, anchor_count=4, crop_height=32, crop_width=64, seed=3
)


class InlinePool:
    def run_calls(self, calls):
        return (call() for call in calls)


def generate_translation(seed, index, size, triplet_count):
    """Returns a scene whose displacement in px is its index."""
    ground_truth = GroundTruth(np.full((*size, 2), (index, 0), np.float32), np.ones(size, bool))
    image = np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)
    return FlowPair(image, image, ground_truth), sample_triplets(np.random.default_rng(0), ground_truth, triplet_count)


def read_displacements(shards, config, **options):
    """Reads the displacements [steps, slots, N] of a training dataset with generated translations."""
    scenes = SceneSource(generate_translation, config, InlinePool())
    dataset = make_training_dataset(shards, config, scenes=scenes, **options)
    return np.array([[sample.compute_displacements() for sample in step_samples] for step_samples in dataset])


def test_training_dataset_mixes_scenes_with_records_and_starts_at_any_step_and_slot(records_directory):
    shards = find_shards(records_directory, "train")
    config = dataclasses.replace(CONFIG, synthetic_fraction=0.7)
    displacements = read_displacements(shards, config)
    np.testing.assert_array_equal(displacements[[1, 2, 4, 5], :, 0].ravel(), range(8))
    assert (displacements[[0, 3]] % 1).any(axis=-1).all()
    resumed_displacements = read_displacements(shards, config, completed_steps=2, slots=range(1, 2))
    np.testing.assert_array_equal(resumed_displacements, displacements[2:, 1:])


def test_validation_scenes_are_independent_of_the_seed():
    def read_images(seed):
        config = dataclasses.replace(CONFIG, seed=seed, max_validation_pairs=3)
        scenes = SceneSource(generate_translation, config, InlinePool())
        return [sample.image1 for sample in make_validation_dataset([], config, scenes=scenes)]

    images = read_images(seed=0)
    assert len(images) == 3
    np.testing.assert_array_equal(read_images(seed=1), images)


def test_train_on_generated_scenes_stores_no_records_and_rejects_other_data(
    records_directory, tmp_path, run_cli, run_cli_expecting_error
):
    flags = {"workdir": tmp_path, "epochs": 1, "steps_per_epoch": 1, "anchors": 2, "pairs_per_step": 1}
    flags |= {"network": "patchbatch51", "loss": "softmax", "validation_pairs": 1, "view_height": 32, "view_width": 64}
    arguments = ("train", "--nopanels", *samples.format_flags(flags))
    assert "epoch 1/1" in run_cli(*arguments, "--data=synthetic").out
    assert json.loads((tmp_path / "run.json").read_text())["data"] == "synthetic"
    assert "--data=synthetic, not" in run_cli_expecting_error(*arguments, f"--data={records_directory}")


def test_parse_data_flag_prefers_records_named_synthetic(records_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories, scene_fn = parse_data_flag("synthetic,kitti")
    assert directories == ["kitti"]
    assert scene_fn is not None
    (tmp_path / "synthetic").symlink_to(records_directory)
    assert parse_data_flag("synthetic,kitti") == (["synthetic", "kitti"], None)


def test_worker_pool_yields_results_in_order():
    with WorkerPool(2) as pool:
        assert list(pool.run_calls(functools.partial(pow, 2, power) for power in range(9))) == [2**n for n in range(9)]


def test_workers_exit_when_their_parent_is_killed():
    script = "from tfflow.training.workers import WorkerPool; pool = WorkerPool(2); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        assert parent.stdout.readline() == os.linesep.encode()
        parent.kill()
        _, errors = parent.communicate(timeout=60)  # returns once the workers have closed the inherited stderr
    assert not errors


def test_scene_source_reports_failed_worker():
    with pytest.raises(tfflow.InputError, match="exited with status 1"), open_scene_source(pow, CONFIG) as scenes:
        scenes.generate_validation_records(1)
