"""Conversion of unlabeled video, with a fake estimator whose flow is known."""

import json
import re
import shutil
import types
import weakref

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

import tfflow
from data_prep import video as video_module
from data_prep.chaining import FlowStep, chain_steps, reverse_steps
from data_prep.clips import Clip, count_steps, sample_clips, split_clips
from data_prep.config import ConvertConfig, VideoConfig
from data_prep.video import Labeler, convert_videos
from tests import samples
from tests.io.video_samples import make_clip, zero_bytes
from tfflow.core.errors import InputError
from tfflow.datasets import records
from tfflow.datasets.manifest import SPLITS, find_shards, read_manifest
from tfflow.datasets.videos import Video
from tfflow.io.images import write_image

HEIGHT = 32
WIDTH = 48
CANVAS = samples.make_texture(HEIGHT + 64, WIDTH + 64)


def get_position(index):
    """Returns the (x, y) of the content in frame `index`. The velocity changes with each frame."""
    return np.array([index + index // 2, -(index // 3)])


def make_frames(count):
    corners = [(60, 0) - get_position(index) for index in range(count)]
    return [CANVAS[y : y + HEIGHT, x : x + WIDTH] for x, y in corners]


def write_frames(directory, count):
    for index, frame in enumerate(make_frames(count)):
        write_image(directory / f"{index}.png", frame)
    return directory


def make_estimate(vector, *, cut=False, shape=(HEIGHT, WIDTH)):
    return types.SimpleNamespace(
        flow=samples.make_constant_flow(vector, *shape),
        confidence=np.ones(shape, np.float32),
        occlusion=np.zeros(shape, bool),
        cut=cut,
    )


class FakeEstimator:
    """Returns the flow of `make_frames`, and records its calls and how many frames are still in memory."""

    def __init__(self, *, cut_index=None, unconfident_index=None):
        self.cut_index = cut_index
        self.unconfident_index = unconfident_index
        self.calls = []
        self.live_frames = weakref.WeakSet()
        self.max_live_frame_count = 0

    def __call__(self, *frames):
        index1, index2 = (int(re.search(r"(\d+)( of |\.\w+$)", frame.name)[1]) for frame in frames)
        self.calls.append((index1, index2))
        self.live_frames.update(frames)
        self.max_live_frame_count = max(self.max_live_frame_count, len(self.live_frames))
        vector = get_position(index2) - get_position(index1)
        estimate = make_estimate(vector, cut=index1 == self.cut_index, shape=frames[0].pixels.shape[:2])
        if index1 == self.unconfident_index:
            estimate.confidence[:] = 0
        return estimate


def run_conversion(root, output_directory, estimator=None, *, max_gap=4, **options):
    labeler = Labeler(make_estimate_fn=lambda _: estimator or FakeEstimator(), metadata={"model": "fake"})
    config = ConvertConfig(triplets_per_pair=16, **options)
    return convert_videos(str(root), str(output_directory), labeler, config, VideoConfig(max_gap=max_gap))


def read_serialized_records(directory, split):
    return [tf.constant(path.read_bytes()[12:-4]) for path in sorted(directory.glob(f"{split}-*"))]


def read_index_pairs(directory, splits=SPLITS):
    """Reads the (index1, index2) in the name of each record."""
    index_pairs = []
    for shard in (shard for split in splits for shard in find_shards(directory, split)):
        with open(shard.path, "rb") as file:
            indices = re.search(rb"/(\d{7})-(\d{7})", file.read()).groups()
        index_pairs.append(tuple(map(int, indices)))
    return index_pairs


def read_file_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def make_uniform_step(vector):
    return FlowStep.from_estimates(make_estimate(vector), make_estimate(np.negative(vector)))


def test_chain_steps_samples_each_flow_at_the_current_position():
    stretch_step = make_uniform_step((0, 0))
    stretch_step.forward[..., 0] = np.arange(WIDTH) / 4
    stretch_step.backward[..., 0] = -np.arange(WIDTH) / 5
    steps = [make_uniform_step((4, -2)), stretch_step]
    assert_allclose(chain_steps(steps).flow[10, 12], (8, -2), atol=1e-3)
    assert_allclose(chain_steps(reverse_steps(steps)).flow[8, 20], (-8, 2), atol=1e-3)


@pytest.mark.parametrize(
    ("direction", "channel", "value", "expected_pixel"),
    [
        pytest.param("forward", 2, 0.2, (22, 16), id="unconfident"),
        pytest.param("forward", 3, 1, (22, 16), id="occluded"),
        pytest.param("backward", 2, 0.2, (21, 13), id="unconfident_backward"),
        pytest.param("backward", 0, -1.5, (21, 13), id="inconsistent"),
    ],
)
def test_chain_steps_rejects_the_pixel_that_reaches_an_unreliable_vector(direction, channel, value, expected_pixel):
    steps = [make_uniform_step((4, -2)), make_uniform_step((3, 1))]
    getattr(steps[1], direction)[20, 20, channel] = value
    expected_mask = np.zeros((HEIGHT, WIDTH), bool)
    expected_mask[2:, :-7] = True  # row 1 leaves the image in the first step, and returns in the second
    expected_mask[expected_pixel] = False
    labels = chain_steps(steps)
    assert_array_equal(labels.valid, expected_mask)
    assert_array_equal(labels.flow, expected_mask[..., None] * (7, -1))


@pytest.fixture(scope="module")
def conversion(tmp_path_factory):
    directory = tmp_path_factory.mktemp("video")
    estimator = FakeEstimator()
    root = write_frames(directory / "frames", 31)
    manifest = run_conversion(root, directory / "records", estimator)
    return types.SimpleNamespace(root=root, directory=directory / "records", estimator=estimator, manifest=manifest)


def test_convert_videos_stores_the_frames_and_flow_that_each_name_states(conversion):
    frames = make_frames(31)
    validation_records = list(tfflow.read_records(conversion.directory, "validation"))
    assert len(validation_records) == 10
    for record in validation_records:
        index1, index2 = map(int, record.name.numpy().decode().removeprefix("frames/").split("-"))
        valid = record.valid.numpy()
        assert_allclose(record.first * 255, frames[index1], atol=1e-3)
        assert_allclose(record.second * 255, frames[index2], atol=1e-3)
        assert valid.mean() > 0.8
        assert_allclose(record.flow.numpy()[valid] - (get_position(index2) - get_position(index1)), 0, atol=1e-4)


def test_convert_videos_uses_each_gap_in_both_directions_in_shuffled_order(conversion):
    index_pairs = read_index_pairs(conversion.directory, ["train"])
    assert {index2 - index1 for index1, index2 in index_pairs} == {-4, -3, -2, -1, 1, 2, 3, 4}
    assert len(set(index_pairs)) == len(index_pairs)
    assert np.abs(np.diff(np.max(index_pairs, axis=1))).mean() > 3


def test_convert_videos_computes_each_flow_once_in_bounded_memory(conversion):
    calls = conversion.estimator.calls
    assert len(calls) == len(set(calls)) == len(conversion.manifest.shards)
    assert conversion.estimator.max_live_frame_count <= 8


def test_convert_videos_separates_the_splits_of_a_single_video(conversion):
    assert np.max(read_index_pairs(conversion.directory, ["train"])) == 22
    assert np.min(read_index_pairs(conversion.directory, ["validation"])) == 25
    assert conversion.manifest.held_out == ["frames from frame 25"]


def test_convert_videos_restarts_after_an_interrupt_and_depends_only_on_the_seed(conversion, tmp_path):
    fake_estimator = FakeEstimator()

    def estimate_until_interrupt(frame1, frame2):
        if len(fake_estimator.calls) == 6:
            raise KeyboardInterrupt
        return fake_estimator(frame1, frame2)

    with pytest.raises(KeyboardInterrupt):
        run_conversion(conversion.root, tmp_path / "same", estimate_until_interrupt, seed=5)
    with pytest.raises(InputError, match="not a finished"):
        read_manifest(tmp_path / "same")
    run_conversion(conversion.root, tmp_path / "same")
    assert read_file_contents(tmp_path / "same") == read_file_contents(conversion.directory)
    run_conversion(conversion.root, tmp_path / "other", seed=1)
    assert set(read_index_pairs(tmp_path / "other")) != set(read_index_pairs(conversion.directory))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("cut", "0000005-0000006: is a cut"), ("corrupt", "6.png"), ("resized", "6.png"), ("unconfident", "reliable")],
)
def test_convert_videos_never_chains_across_a_fault(tmp_path, fault, message):
    root = write_frames(tmp_path / "frames", 16)
    if fault == "corrupt":
        (root / "6.png").write_bytes(b"corrupt")
    if fault == "resized":
        write_image(root / "6.png", CANVAS)
    estimator = FakeEstimator(
        cut_index=5 if fault == "cut" else None, unconfident_index=6 if fault == "unconfident" else None
    )
    manifest = run_conversion(root, tmp_path / "records", estimator)
    index_pairs = read_index_pairs(tmp_path / "records", ["train"])
    assert not [pair for pair in index_pairs if min(pair) <= 5 < max(pair)]
    assert np.max(index_pairs) == 11
    assert message in manifest.skipped[0]
    assert len(list((tmp_path / "records").glob("*.tfrecord"))) == len(manifest.shards)


def test_convert_videos_reads_a_tree_and_holds_out_whole_videos(tmp_path):
    root = tmp_path / "tree"
    write_frames(root / "day/frames", 4)
    make_clip(root / "day/a.mp4", make_frames(5))
    write_image(root / "day/a.jpg", CANVAS)
    write_image(root / "day/a-poster.jpg", CANVAS)
    make_clip(root / "b.mkv", make_frames(6))
    (root / "broken.mp4").write_bytes(b"corrupt")
    (root / "day/cycle").symlink_to(root)
    manifest = run_conversion(root, root / "records")
    assert manifest.split_by == "video"
    assert manifest.held_out in (["day/frames"], ["day/a.mp4"])
    assert len(manifest.shards) == 2 * (3 + 4 + 5)
    assert ["broken.mp4" in message for message in manifest.skipped] == [True]


def test_convert_videos_continues_after_a_corrupt_range(tmp_path):
    path = make_clip(tmp_path / "clip.mkv", make_frames(30), encoder_options={"g": "5"})
    manifest = run_conversion(zero_bytes(path, start=0.5, length=0.05), tmp_path / "records")
    (message,) = manifest.skipped
    first_index, last_index = map(int, re.search(r"frames (\d+) .*to (\d+) \(", message).groups())
    index_pairs = read_index_pairs(tmp_path / "records")
    assert not [pair for pair in index_pairs if min(pair) <= last_index and first_index <= max(pair)]
    assert np.max(index_pairs) == 29


def test_convert_videos_spreads_a_limited_pair_count_over_the_video(conversion, tmp_path):
    manifest = run_conversion(conversion.root, tmp_path / "records", pair_count=11)
    assert [counts["pairs"] for counts in manifest.count_by_split().values()] == [8, 2]
    clips = sample_clips([Clip(Video("a", None), 0, 100), Clip(Video("b", None), 10, 310)], max_step_count=64)
    assert [(clip.video.name, clip.first_index, clip.last_index) for clip in clips] == [
        ("a", 42, 58),
        ("b", 52, 68),
        ("b", 152, 168),
        ("b", 252, 268),
    ]


@pytest.mark.parametrize("seed", range(4))
def test_split_clips_never_holds_out_most_of_the_frames(seed):
    clips = [Clip(Video("long", None), 0, 900), Clip(Video("short", None), 0, 10)]
    split = split_clips(clips, np.random.default_rng(seed), validation_fraction=0.2, margin=6)
    assert split.held_out == ["short"]
    assert count_steps(split.train) == 900


def test_convert_videos_quantizes_float_frames(tmp_path):
    (tmp_path / "frames").mkdir()
    for index, frame in enumerate(make_frames(4)):
        tifffile.imwrite(tmp_path / f"frames/{index}.tif", np.float32(frame[..., 0]) * 1e-6 - 1e-4)
    run_conversion(tmp_path / "frames", tmp_path / "records")
    record = records.parse_record(read_serialized_records(tmp_path / "records", "train")[0])
    expected = np.float32(make_frames(2))[..., 0]
    expected = (expected - expected.min()) / np.ptp(expected)
    assert_allclose((record.first + record.second)[..., 0], expected.sum(axis=0), atol=1e-4)


def test_convert_videos_rejects_a_full_disk_before_estimating(conversion, tmp_path, monkeypatch):
    disk_usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(video_module.shutil, "disk_usage", lambda _: disk_usage)
    estimator = FakeEstimator()
    with pytest.raises(InputError, match="lower --pairs or --short_side"):
        run_conversion(conversion.root, tmp_path / "records", estimator)
    assert not estimator.calls


@pytest.mark.usefixtures("shared_estimator")
def test_convert_command_labels_a_downscaled_video_with_the_model(run_cli, tmp_path):
    path = make_clip(tmp_path / "clip.mp4", samples.make_translating_frames(5, 128, 192, shift=(4, -2)))
    directory = tmp_path / "records"
    output = run_cli("convert", "--dataset=video", f"--root={path}", f"--output={directory}", "--short_side=64")
    assert "train: 4 model-labelled pairs" in output.out
    assert json.loads((directory / "manifest.json").read_text())["model_labelled"]["preset"] == "balanced"
    serialized_records = read_serialized_records(directory, "train")
    for (index1, index2), serialized in zip(read_index_pairs(directory, ["train"]), serialized_records, strict=True):
        record = records.parse_record(serialized)
        assert record.valid.numpy().mean() > 0.8
        epe = samples.compute_epe(record.flow[record.valid].numpy(), (index2 - index1) * np.array([2, -1]))
        assert epe.mean() < 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset=images --root=videos/clip.mp4", "use --dataset=video"),
        ("--dataset=images --root=videos", "use --dataset=video"),
        ("--dataset=video --root=videos", "a single video needs 4 frames"),
        ("--dataset=video --root=videos --pairs=3", "--pairs=3"),
        ("--dataset=video --root=videos --beam_options=", "--beam_options does not apply"),
        ("--dataset=video --root=empty", "contains no video"),
        ("--dataset=video --root=missing", "no such file"),
        ("--dataset=video --root=missing --hard", "--hard does not apply to --dataset=video"),
        ("--dataset=synthetic --preset=fast", "--preset requires --dataset=video"),
    ],
)
def test_convert_command_rejects_invalid_video_input(
    run_cli_expecting_error, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "videos").mkdir()
    make_clip(tmp_path / "videos/clip.mp4", make_frames(3))
    assert message in run_cli_expecting_error("convert", "--output=records", *arguments.split())
    assert not (tmp_path / "records").exists()
