"""Video discovery in directory trees, tables on reruns, and cleanup after signals."""

import csv
import os
import signal
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest

import tfflow
from tests import samples
from tests.io.video_samples import make_clip
from tfflow.cli import process
from tfflow.cli.main import run_command_line
from tfflow.inference import estimator as estimator_module
from tfflow.io import images
from tfflow.io.files import create_scratch_directory
from tfflow.io.video.discovery import find_videos

FLOW_COMMAND = ("flow", "--preset=fast")
FRAMES = samples.make_translating_frames(3, shift=(2, -1))


@pytest.fixture(autouse=True)
def enter_directory_with_tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tree").mkdir()
    for stem in "ab":
        make_clip(Path(f"tree/{stem}.mp4"), FRAMES)


def find_video_names(excluded_paths=()):
    return {str(subdirectory): path.name for subdirectory, path in find_videos(Path("tree"), excluded_paths).items()}


def write_images(names):
    for name in names.split():
        images.write_image(f"tree/{name}", FRAMES[0])


def write_animation(path, *, frame_count=3):
    first_image, *other_images = map(PIL.Image.fromarray, FRAMES[:frame_count])
    first_image.save(path, save_all=True, append_images=other_images)


def write_silent_audio(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("aac", rate=48000, layout="mono")
        audio = av.AudioFrame.from_ndarray(np.zeros((1, 4800), np.float32), format="fltp", layout="mono")
        audio.sample_rate = 48000
        container.mux(stream.encode(audio) + stream.encode())


def read_table_keys():
    with Path("table.csv").open(encoding="utf-8") as file:
        return [f"{row['video']}:{row['frame']}" for row in csv.DictReader(file)]


def read_median_motions(directory):
    flows = {path.name: tfflow.read_flow(path)[0] for path in Path(directory).glob("0*")}
    return {name: tuple(np.rint(np.median(flow, axis=(0, 1)))) for name, flow in flows.items()}


@pytest.mark.parametrize("names", ["a.jpg b.jpg", "A.webp b.mp4.jpg a-poster.png cover.jpg", "1.png"])
def test_find_videos_ignores_thumbnails(names):
    write_images(names)
    assert find_video_names() == {"a": "a.mp4", "b": "b.mp4"}


@pytest.mark.parametrize("names", ["0.png 1.png", "a_0001.png a_0002.png", "left.png right.png", "a.png 1.png"])
def test_flow_rejects_frames_beside_videos(run_cli_expecting_error, names):
    write_images(names)
    assert "tree: contains both frames" in run_cli_expecting_error(*FLOW_COMMAND, "tree", "--output=out")


def test_find_videos_skips_excluded_paths():
    write_images("0.png 1.png")
    assert find_video_names([Path("tree/a.mp4"), Path("tree/b.mp4")]) == {}


def test_find_videos_accepts_any_format_and_ignores_sidecar_files():
    make_clip(Path("tree/c.nut"), FRAMES).rename("tree/c.recording")
    make_clip(Path("tree/d.h264"), FRAMES)
    Path("tree/corrupt.vob").write_bytes(b"no video")
    for name in ("a.gif", "e.gif", "f.png", "g.webp"):
        write_animation(f"tree/{name}")
    write_animation("tree/still.gif", frame_count=1)
    for name in ("a.json", "a.srt", "a.nfo", "README", "a.bin"):
        Path("tree", name).write_text("1\n00:00:01,000 --> 00:00:02,000\ntext\n" * 4000)
    PIL.Image.fromarray(FRAMES[0]).save("tree/still.pcx")
    write_silent_audio("tree/a.m4a")
    os.mkfifo("tree/pipe")
    assert sorted(find_video_names()) == ["a", "a.gif", "b", "c", "corrupt", "d", "e", "f", "g"]


@pytest.mark.parametrize("beam_flags", [(), ("--beam_options=--runner=FnApiRunner",)], ids=["local", "beam"])
def test_flow_mirrors_a_tree_with_one_model_and_continues_after_a_corrupt_video(
    shared_estimator, capsys, monkeypatch, beam_flags
):
    Path("set/run/deep").mkdir(parents=True)
    make_clip(Path("set/a.b.mp4"), FRAMES).rename("set/a.b.MP4")
    make_clip(Path("set/run/deep/c.mkv"), [FRAMES[2], FRAMES[1]])
    Path("set/run/corrupt.avi").write_bytes(b"no video")
    Path("set/run/loop").symlink_to("..")
    images.write_image("set/cover.jpg", FRAMES[0])
    load_calls = []
    load_estimator = estimator_module.load_estimator

    def record_load(*arguments):
        load_calls.append(arguments)
        return load_estimator(*arguments)

    monkeypatch.setattr(estimator_module, "load_estimator", record_load)
    for _ in range(2):
        assert run_command_line([*FLOW_COMMAND, "set", "--output=out", *beam_flags]) == 1
        *_, video_error, summary = capsys.readouterr().err.splitlines()
        assert "set/run/corrupt.avi: is not a video" in video_error
        assert "1 of 3 videos failed" in summary
    assert read_median_motions("out/a.b") == {"0000000.flo": (2, -1), "0000001.flo": (2, -1)}
    assert read_median_motions("out/run/deep/c") == {"0000000.flo": (-2, 1)}
    assert len(load_calls) == 1
    assert os.listdir("out/run") == ["deep"]


def test_tree_table_keeps_its_rows_when_a_rerun_is_rejected(run_cli, shared_estimator):
    arguments = [*FLOW_COMMAND, "tree", "--output=out", "--table=table.csv"]
    run_cli(*arguments)
    table_bytes = Path("table.csv").read_bytes()
    assert run_command_line([*arguments, "--gap=2"]) == 1
    assert Path("table.csv").read_bytes() == table_bytes


def test_tree_table_keeps_the_rows_of_a_video_that_fails_on_a_rerun(run_cli, shared_estimator):
    arguments = [*FLOW_COMMAND, "tree", "--table=table.csv"]
    run_cli(*arguments)
    table_bytes = Path("table.csv").read_bytes()
    Path("tree/a.mp4").write_bytes(b"no video")
    make_clip(Path("tree/c.mp4"), FRAMES[:2])
    assert run_command_line(arguments) == 1
    assert Path("table.csv").read_bytes().startswith(table_bytes)
    assert read_table_keys() == ["./a:0", "./a:1", "./b:0", "./b:1", "./c:0"]


def test_video_table_is_not_replaced_by_a_shorter_one_from_a_corrupt_video(run_cli, capsys, shared_estimator):
    frames = samples.make_translating_frames(12, shift=(2, -1))
    video_path = make_clip(Path("long.avi"), frames, "mjpeg", pixel_format="yuvj420p")
    arguments = [*FLOW_COMMAND, "long.avi", "--table=table.csv"]
    run_cli(*arguments)
    table_bytes = Path("table.csv").read_bytes()
    os.truncate(video_path, video_path.stat().st_size * 9 // 10)
    assert run_command_line(arguments) == 1
    assert "table.csv: was not replaced" in capsys.readouterr().err
    assert Path("table.csv").read_bytes() == table_bytes


@pytest.fixture
def reset_signal_handlers():
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield
    for signal_number, handler in handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_flow_removes_its_scratch_files_on_a_signal(
    monkeypatch, shared_estimator, reset_signal_handlers, signal_number
):
    def send_signal(*_args, **_kwargs):
        assert len(list(Path().glob(".*/*.flo"))) == 2
        assert callable(signal.getsignal(signal_number))
        signal.raise_signal(signal_number)

    monkeypatch.setattr("tfflow.sequence.runner.write_visualization", send_signal)
    process.install_signal_handlers()
    assert run_command_line([*FLOW_COMMAND, "tree/a.mp4", "--picture=color.mp4"]) == 128 + signal_number
    assert os.listdir() == ["tree"]


def test_signal_handlers_respect_nohup(reset_signal_handlers):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    process.install_signal_handlers()
    assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def test_scratch_directory_reclaims_abandoned_ones_and_keeps_those_in_use(tmp_path):
    with create_scratch_directory(tmp_path) as abandoned_directory:
        pass
    tfflow.write_flow(abandoned_directory / "0000000.flo", samples.make_constant_flow())  # as after SIGKILL
    Path(f"{abandoned_directory}.lock").touch()
    with create_scratch_directory(tmp_path) as active_directory:
        assert not abandoned_directory.exists()
        with create_scratch_directory(tmp_path):
            assert active_directory.is_dir()
    assert os.listdir() == ["tree"]


def test_scratch_directory_leaves_no_new_empty_parent(tmp_path):
    with create_scratch_directory(tmp_path / "new/parent") as scratch_directory:
        assert scratch_directory.is_dir()
    assert os.listdir() == ["tree"]
