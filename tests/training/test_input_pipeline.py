import dataclasses
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.datasets import records
from tfflow.datasets.manifest import find_shards
from tfflow.training.config import TrainConfig
from tfflow.training.input_pipeline import make_training_dataset

TWO_PAIR_CONFIG = TrainConfig(epoch_count=1, steps_per_epoch=30, anchor_count=4, pairs_per_step=2)


def read_triplets(records_directory, **options):
    """Reads the triplets [steps, slots, N, 3, 2] of a training dataset."""
    dataset = make_training_dataset(find_shards(records_directory, "train"), TWO_PAIR_CONFIG, **options)
    return np.array([[sample.triplets for sample in batch] for batch in dataset])


def read_first_sample(records_directory, *, stage):
    dataset = make_training_dataset(find_shards(records_directory, "train"), TrainConfig(stage=stage))
    (sample,) = next(iter(dataset))
    return sample


def find_largest_shard(records_directory):
    return max(find_shards(records_directory, "train"), key=lambda shard: shard.pair_count)


def count_bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.fixture(scope="module")
def all_triplets(records_directory):
    return read_triplets(records_directory)


@pytest.mark.parametrize("completed_steps", [3, 11, 17])
def test_training_dataset_starts_at_any_step_and_slot(records_directory, all_triplets, completed_steps):
    assert all_triplets.shape[:2] == (30, 2)
    triplets = read_triplets(records_directory, completed_steps=completed_steps, slots=range(1, 2))
    np.testing.assert_array_equal(triplets, all_triplets[completed_steps:, 1:])


def test_training_dataset_has_dense_ground_truth_only_for_decoder(records_directory):
    descriptor_sample = read_first_sample(records_directory, stage="descriptors")
    decoder_sample = read_first_sample(records_directory, stage="refiner")
    assert decoder_sample.flow.shape == (64, 96, 2)
    assert descriptor_sample.flow.shape == (0, 0, 2)
    for field in ("image1", "image2", "triplets", "zero_motion_coords"):
        np.testing.assert_array_equal(getattr(descriptor_sample, field), getattr(decoder_sample, field))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_selective_reader_skips_bytes_of_other_records(records_directory):
    shards = find_shards(records_directory, "train") * 4
    dataset = records.read_selected_records(shards, lambda index: index % 8 == 3)
    initial_byte_count = count_bytes_read()
    selected_records = list(dataset.as_numpy_iterator())
    byte_count = count_bytes_read() - initial_byte_count
    all_records = list(tf.data.TFRecordDataset([shard.path for shard in shards]).as_numpy_iterator())
    assert selected_records == all_records[3::8]
    assert byte_count < sum(shard.byte_count for shard in shards) / 3


def test_selective_reader_supports_tensorflow_file_systems(records_directory):
    shard = find_largest_shard(records_directory)
    tf.io.gfile.copy(shard.path, "ram://shard")
    (record,) = records.read_selected_records(
        [dataclasses.replace(shard, path="ram://shard")], lambda index: index == 1
    )
    assert record == list(tf.data.TFRecordDataset(shard.path))[1]


@pytest.mark.parametrize("byte_index", [0, 7])
def test_selective_reader_reports_corrupt_length_of_skipped_record(records_directory, tmp_path, byte_index):
    corrupt_directory = shutil.copytree(records_directory, tmp_path / "records")
    shard = find_largest_shard(corrupt_directory)
    content = bytearray(Path(shard.path).read_bytes())
    content[byte_index] ^= 0x80
    Path(shard.path).write_bytes(content)
    with pytest.raises(InputError, match="is corrupt"), records.report_corrupt_shards([corrupt_directory]):
        list(records.read_selected_records([shard], lambda index: index == 1))
