"""`read_frames` on stored sequences, pipes and URLs."""

import os
import queue
import select
import socket
import threading
import traceback

import numpy as np
import pytest

from tests.io.live_samples import TIMEOUT_SECONDS, encode_y4m_frames, reserve_closed_port, serve_fifo, serve_socket
from tests.io.video_samples import make_clip, zero_bytes
from tests.samples import make_translating_frames
from tfflow.core.errors import InputError
from tfflow.io import images, sources
from tfflow.io.paths import redact_url
from tfflow.io.sources import open_source, read_frames

FRAMES = make_translating_frames(6)
HTTP_HEADER = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def transport_stream(tmp_path_factory):
    return make_clip(tmp_path_factory.mktemp("sources") / "clip.ts")


def format_playlist(segment):
    return f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{segment}\n#EXT-X-ENDLIST\n".encode()


def test_read_frames_returns_the_rgb_arrays_of_a_directory(tmp_path):
    for index, frame in enumerate(FRAMES):
        images.write_image(tmp_path / f"{index}.png", frame)
    np.testing.assert_array_equal(list(read_frames(tmp_path)), FRAMES)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("clip.ts", {}),
        ("clip.mkv", {"audio_seconds": 0.2}),
        ("clip.flv", {}),
        ("clip.h264", {}),
        ("clip.mjpg", {"codec": "mjpeg"}),
        ("clip.mp4", {"rotation": 90, "container_options": {"movflags": "+frag_keyframe+empty_moov"}}),
    ],
)
def test_read_frames_returns_the_same_frames_from_a_fifo_as_from_a_file(tmp_path, name, options):
    path = make_clip(tmp_path / name, FRAMES, **options)
    with serve_fifo(tmp_path / "fifo", [path.read_bytes()]) as fifo:
        frames = list(read_frames(fifo))
    assert len(frames) == len(FRAMES)
    np.testing.assert_array_equal(frames, list(read_frames(path)))


def test_read_frames_reads_standard_input_and_leaves_it_open(transport_stream, monkeypatch):
    with transport_stream.open("rb") as file:
        monkeypatch.setattr(sources, "_STANDARD_INPUT_DESCRIPTOR", file.fileno())
        np.testing.assert_array_equal(list(read_frames("-")), list(read_frames(transport_stream)))
        assert os.fstat(file.fileno()).st_size > 0


@pytest.mark.parametrize("scheme", ["tcp", "http"])
def test_read_frames_reads_a_url(transport_stream, scheme):
    is_http = scheme == "http"
    with serve_socket([HTTP_HEADER if is_http else b"", transport_stream.read_bytes()], is_http=is_http) as host:
        frames = list(read_frames(f"{scheme}://{host}"))
    np.testing.assert_array_equal(frames, list(read_frames(transport_stream)))


def test_read_frames_reports_a_download_that_ends_early(transport_stream):
    data = transport_stream.read_bytes()
    header = f"HTTP/1.1 200 OK\r\nContent-Length: {2 * len(data)}\r\n\r\n".encode()
    with serve_socket([header, data], is_http=True) as host, pytest.raises(InputError, match="cannot be read"):
        list(read_frames(f"http://{host}"))


def test_read_frames_returns_each_frame_before_the_next_is_sent(tmp_path):
    chunks = queue.SimpleQueue()
    with serve_fifo(tmp_path / "fifo", iter(chunks.get, None)) as fifo:
        frames = read_frames(fifo, timeout_seconds=TIMEOUT_SECONDS)
        for chunk, expected in zip(encode_y4m_frames(FRAMES), FRAMES, strict=True):
            chunks.put(chunk)
            np.testing.assert_array_equal(next(frames)[..., 0], expected[..., 1])
        chunks.put(None)
        assert next(frames, None) is None


def test_read_frames_bounds_its_lookahead_and_stops_its_thread_when_closed(tmp_path):
    first_chunk, chunk = encode_y4m_frames(FRAMES[:2])
    lookahead_exceeded = threading.Event()

    def iterate_chunks():
        yield first_chunk
        yield from [chunk] * 100
        lookahead_exceeded.set()

    other_threads = set(threading.enumerate())
    with serve_fifo(tmp_path / "fifo", iterate_chunks()) as fifo:
        frames = read_frames(fifo)
        next(frames)
        threads = set(threading.enumerate()) - other_threads
        assert not lookahead_exceeded.wait(0.3)
        frames.close()
    for thread in threads:
        thread.join(TIMEOUT_SECONDS)
        assert not thread.is_alive()


def test_read_frames_times_out_on_a_fifo_without_a_writer(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(InputError, match=r"fifo: timed out, because no frame arrived for 0\.2 s"):
        next(read_frames(tmp_path / "fifo", timeout_seconds=0.2))


def test_read_frames_times_out_on_a_stalled_server():
    with serve_socket([], stall=True) as host, pytest.raises(InputError, match=f"^tcp://{host}: timed out"):
        next(read_frames(f"tcp://{host}", timeout_seconds=0.2))


@pytest.mark.parametrize("data", [b"", b"not a video\n" * 100])
def test_read_frames_rejects_a_pipe_without_a_video(tmp_path, data):
    with serve_fifo(tmp_path / "fifo", [data]) as fifo, pytest.raises(InputError, match="is not a video"):
        next(read_frames(fifo))


def test_live_source_skips_a_corrupt_range_and_keeps_the_frame_indices(tmp_path, transport_stream):
    expected_frames = list(read_frames(transport_stream))
    with serve_fifo(tmp_path / "fifo", [zero_bytes(transport_stream).read_bytes()]) as fifo:
        items = list(open_source(fifo).read_frames())
    (error,) = [item for item in items if isinstance(item, InputError)]
    assert "is truncated or corrupt after frame" in str(error)
    later_frames = items[items.index(error) + 1 :]
    assert later_frames[-1][0] == len(expected_frames) - 1
    for index, frame in later_frames:
        np.testing.assert_array_equal(frame.pixels, expected_frames[index])


def test_read_frames_joins_a_running_stream_at_a_keyframe(tmp_path, transport_stream):
    data = transport_stream.read_bytes()
    with serve_fifo(tmp_path / "fifo", [data[len(data) // 2 :]]) as fifo:
        frames = list(read_frames(fifo))
    assert len(frames) == 24
    np.testing.assert_array_equal(frames, list(read_frames(transport_stream))[-24:])


@pytest.mark.parametrize("scheme", ["http", "rtsp", "unknown"])
def test_read_frames_omits_credentials_from_errors(scheme):
    with reserve_closed_port() as host:
        url = f"{scheme}://user:secret@{host}/secret?token=secret"
        with pytest.raises(InputError, match=f"^{scheme}://{host}/...: cannot be read") as error:
            next(read_frames(url))
    assert "secret" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://user:p@ss@camera:554", "rtsp://camera:554"),
        ("rtsp://user:p/ss@camera/live", "rtsp://..."),
        ("rtmp://[::1]/app/key", "rtmp://[::1]/..."),
        ("srt://camera?passphrase=a@b", "srt://..."),
        ("clips/a@b.mp4", "clips/a@b.mp4"),
    ],
)
def test_redact_url_keeps_only_the_scheme_and_the_host(url, expected):
    assert redact_url(url) == expected


def test_read_frames_opens_no_url_from_a_local_or_piped_playlist(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = format_playlist(f"http://127.0.0.1:{server.getsockname()[1]}/clip.ts")
        path = tmp_path / "list.m3u8"
        path.write_bytes(playlist)
        with serve_fifo(tmp_path / "fifo.m3u8", [playlist]) as fifo:
            for source in (path, path.as_uri(), fifo):
                with pytest.raises(InputError, match="not a video"):
                    next(read_frames(source, timeout_seconds=2))
        pending_connections, _, _ = select.select([server], [], [], 0)
        assert not pending_connections


def test_read_frames_opens_no_local_file_from_a_remote_playlist(transport_stream):
    chunks = [HTTP_HEADER, format_playlist(transport_stream.as_uri())]
    with serve_socket(chunks, is_http=True) as host, pytest.raises(InputError, match="not a video"):
        next(read_frames(f"http://{host}/list.m3u8"))
