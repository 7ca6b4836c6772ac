import dataclasses
import json
import shutil

import numpy as np
import pytest

from tfflow.core.errors import InputError
from tfflow.models import registry, weight_files
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE, PRETRAINED_DIRECTORY

SMALL_PYRAMID = {"encoders": [{"stride": 4, "widths": [8], "depths": [0], "output_channels": 8}]}


def save_small_pyramid(directory):
    network = registry.build_descriptor_network("pyramid", SMALL_PYRAMID, seed=0)
    registry.save_network(directory / DESCRIPTORS_FILE, network)


def write_weight_file(directory, *, format_version=weight_files.FORMAT_VERSION, **overrides):
    metadata = {"architecture": "pyramid", "config": SMALL_PYRAMID, "decoder_revision": 0} | overrides
    encoded_metadata = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    np.savez(directory / DESCRIPTORS_FILE, format_version=format_version, metadata=encoded_metadata)


def add_decoder_revision(monkeypatch):
    """Simulates a later release, whose current pretrained decoder is "next.npz"."""
    architecture = registry.ARCHITECTURES["pyramid"]
    paths = (*architecture.pretrained_decoders, "next.npz")
    monkeypatch.setitem(registry.ARCHITECTURES, "pyramid", dataclasses.replace(architecture, pretrained_decoders=paths))


def test_weight_file_names_its_architecture(tmp_path):
    save_small_pyramid(tmp_path)
    metadata = json.loads(np.load(tmp_path / DESCRIPTORS_FILE)["metadata"].tobytes())
    assert metadata["architecture"] == "pyramid"
    assert metadata["config"] == SMALL_PYRAMID


def test_work_directory_keeps_its_decoder_when_the_pretrained_one_is_replaced(tmp_path, monkeypatch):
    save_small_pyramid(tmp_path)
    add_decoder_revision(monkeypatch)
    expected = PRETRAINED_DIRECTORY / DECODER_FILE
    assert registry.find_weight_file(tmp_path, DECODER_FILE) == expected

    resumed_network = registry.load_descriptor_network(tmp_path)
    assert registry.find_pretrained_decoder(resumed_network) == expected
    registry.save_network(tmp_path / DESCRIPTORS_FILE, resumed_network)
    assert registry.find_weight_file(tmp_path, DECODER_FILE) == expected


def test_new_work_directory_gets_the_current_pretrained_decoder(tmp_path, monkeypatch):
    add_decoder_revision(monkeypatch)
    save_small_pyramid(tmp_path)
    assert registry.find_weight_file(tmp_path, DECODER_FILE) == PRETRAINED_DIRECTORY / "next.npz"


def test_work_directory_may_have_the_keras_suffix(tmp_path):
    directory = shutil.copytree(PRETRAINED_DIRECTORY, tmp_path / "run.keras")
    assert registry.compute_fingerprint(directory) == registry.compute_fingerprint(None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": weight_files.FORMAT_VERSION + 1}, "upgrade tfflow"),
        ({"architecture": "raft"}, "holds a raft network"),
        ({"config": 3}, "is corrupt"),
        ({"config": {"encoders": [{}]}}, "builds no network"),
        ({}, "weights of a different network"),
    ],
)
def test_load_descriptor_network_rejects_invalid_file(tmp_path, overrides, message):
    write_weight_file(tmp_path, **overrides)
    with pytest.raises(InputError, match=message):
        registry.load_descriptor_network(tmp_path)


@pytest.mark.parametrize("revision", [-1, 99])
def test_find_weight_file_rejects_unknown_decoder_revision(tmp_path, revision):
    write_weight_file(tmp_path, decoder_revision=revision)
    with pytest.raises(InputError, match=f"needs revision {revision} "):
        registry.find_weight_file(tmp_path, DECODER_FILE)
