"""`tfflow flow` and `Estimator.stream` on live sources."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tfflow
from tests import samples
from tests.io.live_samples import TIMEOUT_SECONDS, encode_y4m_frames, reserve_closed_port, serve_fifo, serve_socket
from tests.io.video_samples import make_clip, zero_bytes
from tfflow.inference.result import Result
from tfflow.io.files import list_visible_names
from tfflow.io.sources import read_frames
from tfflow.sequence import live_runner

CHUNKS = encode_y4m_frames(samples.make_translating_frames(4))


@pytest.fixture(autouse=True)
def enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fake_estimator(monkeypatch):
    def estimate_frames(frame1, frame2, previous_flow=None):
        flow = samples.make_constant_flow()
        confidence = np.ones(flow.shape[:2], np.float32)
        return Result(flow, confidence, confidence < 0, backward_fn=lambda: -flow, cut_fn=lambda: False)

    monkeypatch.setattr(live_runner, "make_estimate_fn", lambda *_, **__: estimate_frames)


@pytest.fixture
def default_interrupt_handler():
    """Makes SIGINT raise KeyboardInterrupt even if a shell started pytest in the background, which ignores it."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def wait_for_file(path):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not Path(path).exists() and time.monotonic() < deadline:
        time.sleep(0.01)


@pytest.mark.usefixtures("shared_estimator")
def test_live_source_gives_the_results_of_the_same_file(run_cli, get_estimator):
    Path("a.y4m").write_bytes(b"".join(CHUNKS[:3]))
    run_cli("flow", "a.y4m", "--preset=fast", "--output=file", "--table=file.csv")
    with serve_fifo("fifo", CHUNKS[:3]):
        run_cli("flow", "fifo", "--preset=fast", "--output=live", "--table=live.csv")
    with serve_fifo("fifo", CHUNKS[:3]):
        results = list(get_estimator("fast").stream("fifo"))
    assert Path("live.csv").read_text() == Path("file.csv").read_text()
    for name, result in zip(list_visible_names(Path("file")), results, strict=True):
        assert Path("live", name).read_bytes() == Path("file", name).read_bytes()
        np.testing.assert_array_equal(result.flow, tfflow.read_flow(f"file/{name}")[0])


@pytest.mark.usefixtures("fake_estimator", "default_interrupt_handler")
def test_interrupt_of_a_stalled_source_keeps_all_outputs(capsys):
    def iterate_chunks():
        yield from CHUNKS
        wait_for_file("out/0000002.flo")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with serve_fifo("fifo", iterate_chunks(), stall=True):
        start_time = time.monotonic()
        status = tfflow.run_command_line(["flow", "fifo", "--output=out", "--table=t.csv", "--picture=color.mp4"])
        assert time.monotonic() - start_time < TIMEOUT_SECONDS
    assert status == 130
    assert "wrote 3 flow files in out, color.mp4, t.csv" in capsys.readouterr().out
    assert len(Path("t.csv").read_text().splitlines()) == 4
    assert len(list(read_frames("color.mp4"))) == 3


@pytest.mark.usefixtures("fake_estimator")
def test_stop_ends_the_run_without_waiting_for_another_frame(run_cli):
    with serve_fifo("fifo", CHUNKS, stall=True):
        run_cli("flow", "fifo", "--backward=back", "--picture=color", "--start=1", "--gap=2", "--stop=4")
    assert list_visible_names(Path("color")) == ["0000001.png"]
    np.testing.assert_array_equal(tfflow.read_flow("back/0000001.flo")[0], -samples.make_constant_flow())


@pytest.mark.usefixtures("fake_estimator")
def test_stalled_url_keeps_its_results_and_stores_no_credentials(run_cli_expecting_error):
    with serve_socket(CHUNKS, stall=True) as host:
        line = run_cli_expecting_error("flow", f"tcp://user:secret@{host}", "--output=out", "--timeout_seconds=1")
    assert line == f"tfflow: tcp://{host}: timed out, because no frame arrived for 1 s"
    assert len(list_visible_names(Path("out"))) == 3
    assert not any(b"secret" in path.read_bytes() for path in Path("out").iterdir())


@pytest.mark.usefixtures("fake_estimator")
def test_corrupt_range_is_reported_and_skipped(capsys):
    with serve_fifo("fifo", [zero_bytes(make_clip(Path("a.ts"))).read_bytes()]):
        assert tfflow.run_command_line(["flow", "fifo", "--output=out"]) == 1
    assert "fifo: is truncated or corrupt after frame" in capsys.readouterr().err
    assert Path("out/0000058.flo").exists()
    assert not Path("out/0000030.flo").exists()


@pytest.mark.usefixtures("fake_estimator")
@pytest.mark.parametrize("flag", ["--output=out", "--table=t.csv", "--picture=color.mkv", "--picture=color"])
def test_second_run_is_rejected_before_it_reads(run_cli, run_cli_expecting_error, flag):
    with serve_fifo("fifo", CHUNKS):
        run_cli("flow", "fifo", flag)
    os.mkfifo("fifo")
    assert "a live source cannot resume" in run_cli_expecting_error("flow", "fifo", flag)


@pytest.mark.parametrize(
    "arguments",
    [["--output=out"], ["--output=out", "--beam_options=--runner=FnApiRunner"], ["b", "--output=a.flo"], ["b", "c"]],
    ids=["unreachable", "beam", "pair", "usage"],
)
def test_errors_omit_credentials_and_leave_no_output(run_cli_expecting_error, arguments):
    with reserve_closed_port() as host:
        line = run_cli_expecting_error("flow", f"rtsp://user:secret@{host}/secret", *arguments)
    assert host in line
    assert "secret" not in line
    assert not os.listdir()
