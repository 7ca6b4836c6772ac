"""Reading of intact and corrupt videos."""

import concurrent.futures
import functools
import re
from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest

from tests.io.video_samples import (
    assert_clip_is_intact,
    decode_reference_frames,
    list_packet_ranges,
    make_clip,
    read_clip,
    truncate_file,
    zero_bytes,
)
from tests.samples import make_texture, make_translating_frames
from tfflow.core.errors import InputError
from tfflow.io.video import decoding
from tfflow.io.video.reader import VideoHeader, read_frames, read_header

TS_PACKET_SIZE = 188
OPEN_GOP_OPTIONS = {"x264-params": "keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
FRAGMENTED_OPTIONS = {"movflags": "frag_keyframe+empty_moov"}
VARIABLE_TIMESTAMPS_MS = np.cumsum(np.random.default_rng(0).choice([40, 40, 80], 60)).tolist()
SEEKABLE_ENCODINGS = [
    ("mp4", "libx264", {}),
    ("mp4", "libx264", {"encoder_options": OPEN_GOP_OPTIONS}),
    ("mp4", "libx264", {"timestamps_ms": VARIABLE_TIMESTAMPS_MS}),
    ("mp4", "libx265", {}),
    ("mov", "mjpeg", {}),
    ("mkv", "libx264", {"frame_rate": Fraction(30000, 1001)}),
    ("mkv", "ffv1", {}),
    ("webm", "libvpx-vp9", {}),
]
UNSEEKABLE_ENCODINGS = [
    ("mov", "mpeg2video", {}),
    ("ts", "libx264", {}),
    ("ts", "mpeg2video", {}),
    ("avi", "mjpeg", {}),
    ("avi", "mpeg4", {}),
]


def remux_clip(path, output_path, packet_slice, *, shift_frame_count=0):
    """Copies a slice of the video packets, shifted to earlier times. An MP4 hides the frames before time 0."""
    with av.open(f"file:{path}") as container, av.open(f"file:{output_path}", "w") as output_container:
        stream = container.streams.video[0]
        output_stream = output_container.add_stream_from_template(stream)
        shift_ticks = round(shift_frame_count / stream.guessed_rate / stream.time_base)
        packets = [packet for packet in container.demux(stream) if packet.size]
        for packet in packets[packet_slice]:
            packet.stream = output_stream
            packet.pts -= shift_ticks
            packet.dts -= shift_ticks
            output_container.mux(packet)
    return output_path


def read_corrupt_clip(path, *, intact_path):
    """Asserts that each frame equals the intact one, and returns the frame indices and the single error message."""
    frames, errors = read_clip(path)
    expected = decode_reference_frames(intact_path)
    assert len(errors) == 1
    np.testing.assert_array_equal(list(frames.values()), [expected[index] for index in frames])
    return list(frames), errors[0]


@pytest.mark.parametrize(("suffix", "codec", "options"), SEEKABLE_ENCODINGS + UNSEEKABLE_ENCODINGS)
def test_read_frames_reports_corrupt_range_and_keeps_later_indices(tmp_path, suffix, codec, options):
    path = make_clip(tmp_path / f"clip.{suffix}", codec=codec, **options)
    assert_clip_is_intact(path, frame_count=60)
    position, _ = list_packet_ranges(path)[20]
    corrupt_path = zero_bytes(path, start=position + 20)
    indices, error = read_corrupt_clip(corrupt_path, intact_path=path)
    match = re.fullmatch(rf"{corrupt_path}: frames (\d+) to (\d+) \(.*\) are corrupt", error)
    first_index, last_index = map(int, match.groups())
    assert indices == [*range(first_index), *range(last_index + 1, 60)]
    assert 15 <= first_index <= last_index < 48


@pytest.mark.parametrize("start", [0, 5, 30, 40, 99])
def test_read_frames_start_only_omits_earlier_frames(tmp_path, start):
    path = make_clip(tmp_path / "clip.mp4", encoder_options={"x264-params": "keyint=12:scenecut=0:bframes=0"})
    corrupt_path = zero_bytes(path, *list_packet_ranges(path)[24])
    expected_frames = decode_reference_frames(path)
    # A start of 40 seeks past the corruption.
    expected_errors = [] if start == 40 else [f"{corrupt_path}: frames 23 to 35 (0.96 s to 1.46 s) are corrupt"]
    items = list(read_frames(corrupt_path, start))
    indices_and_errors = [str(item) if isinstance(item, InputError) else item.frame_index for item in items]
    assert indices_and_errors == [*range(start, 23), *expected_errors, *range(max(start, 36), 60)]
    for item in items:
        if not isinstance(item, InputError):
            np.testing.assert_array_equal(item.pixels, expected_frames[item.frame_index])


@pytest.mark.parametrize(("suffix", "codec", "options"), SEEKABLE_ENCODINGS)
def test_read_frames_seeks_to_keyframe_and_keeps_timestamps(tmp_path, suffix, codec, options):
    path = make_clip(tmp_path / f"clip.{suffix}", codec=codec, **options)
    with mock.patch.object(decoding, "_decode_packet", wraps=decoding._decode_packet) as decode_packet:
        frames = list(read_frames(path, start=50))
    assert [frame.frame_index for frame in frames] == list(range(50, 60))
    assert decode_packet.call_count < 18
    if "timestamps_ms" in options:
        expected_seconds = (VARIABLE_TIMESTAMPS_MS[50] - VARIABLE_TIMESTAMPS_MS[0]) / 1000
    else:
        expected_seconds = 50 / options.get("frame_rate", 24)
    assert frames[0].timestamp_seconds == pytest.approx(expected_seconds, abs=1e-3)


def test_read_frames_reports_each_corrupt_range_including_the_start(tmp_path):
    path = make_clip(tmp_path / "clip.mp4")
    packet_ranges = list_packet_ranges(path)
    corrupt_path = zero_bytes(path, *packet_ranges[0])
    corrupt_path = zero_bytes(corrupt_path, *packet_ranges[36])
    frames, errors = read_clip(corrupt_path)
    assert [re.search(r"\d+ to \d+ ", error)[0] for error in errors] == ["0 to 11 ", "34 to 47 "]
    np.testing.assert_array_equal(frames[12], decode_reference_frames(path)[12])


@pytest.mark.parametrize("packet_count", range(16, 33))
def test_read_frames_detects_zeroed_ts_packets_for_any_continuity_counter(tmp_path, packet_count):
    path = make_clip(tmp_path / "clip.ts", codec="mpeg2video")
    position, _ = list_packet_ranges(path)[14]
    corrupt_path = zero_bytes(path, start=position, length=TS_PACKET_SIZE * packet_count)
    indices, _ = read_corrupt_clip(corrupt_path, intact_path=path)
    assert indices[-1] == 59


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
def test_read_frames_stops_at_corruption_with_variable_frame_rate(tmp_path, suffix):
    path = make_clip(tmp_path / f"clip.{suffix}", timestamps_ms=VARIABLE_TIMESTAMPS_MS)
    assert_clip_is_intact(path, frame_count=60)
    indices, error = read_corrupt_clip(zero_bytes(path), intact_path=path)
    last_index = indices[-1]
    assert indices == list(range(last_index + 1))
    seconds = (VARIABLE_TIMESTAMPS_MS[last_index] - VARIABLE_TIMESTAMPS_MS[0]) / 1000
    assert error.endswith(
        f": is corrupt after frame {last_index} ({seconds:.2f} s), and the frames after that cannot be indexed"
    )


@pytest.mark.parametrize(
    ("suffix", "container_options"),
    [("mp4", {"movflags": "faststart"}), ("mp4", FRAGMENTED_OPTIONS), ("mkv", {}), ("ts", {}), ("avi", {})],
)
@pytest.mark.parametrize(
    "corrupt_file", [truncate_file, functools.partial(zero_bytes, start=0.6, length=0.5)], ids=["truncated", "zeroed"]
)
def test_read_frames_reports_missing_end(tmp_path, suffix, container_options, corrupt_file):
    path = make_clip(tmp_path / f"clip.{suffix}", container_options=container_options)
    indices, error = read_corrupt_clip(corrupt_file(path), intact_path=path)
    assert indices == list(range(len(indices)))
    assert f"is truncated or corrupt after frame {indices[-1]} " in error


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize(
    ("codec", "encoder_options"), [("libx264", {}), ("libx264", OPEN_GOP_OPTIONS), ("libx265", {})]
)
def test_read_frames_accepts_trimmed_videos(tmp_path, suffix, codec, encoder_options):
    source_name = "clip.ts" if suffix == "ts" else "clip.mp4"
    path = make_clip(tmp_path / source_name, codec=codec, encoder_options=encoder_options)
    assert_clip_is_intact(remux_clip(path, tmp_path / f"shifted.{suffix}", slice(41), shift_frame_count=5))
    assert_clip_is_intact(remux_clip(path, tmp_path / f"trimmed.{suffix}", slice(5, None)), frame_count=48)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_read_frames_ignores_longer_and_corrupt_audio(tmp_path, suffix):
    path = make_clip(tmp_path / f"clip.{suffix}", audio_seconds=6.0)
    position, _ = list_packet_ranges(path, "audio")[3]
    offset = TS_PACKET_SIZE if suffix == "ts" else 8
    length = TS_PACKET_SIZE if suffix == "ts" else 40
    assert_clip_is_intact(path, frame_count=60)
    assert_clip_is_intact(zero_bytes(path, start=position + offset, length=length), frame_count=60)
    assert_clip_is_intact(zero_bytes(path, start=0.85, length=0.05), frame_count=60)


@pytest.mark.parametrize("header_frame_count", [0, 30, 90])
def test_read_frames_ignores_wrong_frame_count_in_header(tmp_path, header_frame_count):
    path = make_clip(tmp_path / "clip.avi", codec="mjpeg")
    data = bytearray(path.read_bytes())
    for position in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[position : position + 4] = header_frame_count.to_bytes(4, "little")
    path.write_bytes(data)
    assert_clip_is_intact(path, frame_count=60)


def test_read_header_rejects_cover_art(tmp_path):
    with av.open(tmp_path / "song.mp4", "w") as container:
        stream = container.add_stream("png", width=96, height=64, pix_fmt="rgb24")
        stream.disposition = av.stream.Disposition.attached_pic.value
        container.mux(stream.encode(av.VideoFrame.from_ndarray(make_texture(64, 96))) + stream.encode())
    with pytest.raises(InputError, match="is not a video"):
        read_header(tmp_path / "song.mp4")


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_read_header_returns_frame_count_and_frame_rate(tmp_path, suffix):
    path = make_clip(tmp_path / f"clip.{suffix}", frame_rate=25)
    assert read_header(path) == VideoHeader(frame_count=60, frame_rate=25.0)


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format", "dtype", "channel_shape"),
    [
        ("mkv", "ffv1", "gray", np.uint8, ()),
        ("mkv", "ffv1", "gray16le", np.uint16, ()),
        ("mkv", "ffv1", "gray10le", np.uint16, ()),
        ("mkv", "ffv1", "gbrp12le", np.uint16, (3,)),
        ("mov", "png", "rgb24", np.uint8, (3,)),
        ("mov", "png", "rgba64be", np.uint16, (4,)),
        ("nut", "rawvideo", "bgr48le", np.uint16, (3,)),
        ("mov", "exr", "gbrpf32le", np.float32, (3,)),
    ],
)
def test_read_frames_preserves_grayscale_and_rgb_values(tmp_path, suffix, codec, pixel_format, dtype, channel_shape):
    max_value = 255 if dtype == np.uint8 else 1023
    values = np.random.default_rng(0).uniform(0, max_value, (2, 18, 21, *channel_shape)).astype(dtype)
    path = tmp_path / f"clip.{suffix}"
    make_clip(path, list(values), codec, pixel_format=pixel_format, source_format=pixel_format)
    frames, _ = read_clip(path)
    expected = values[1, ..., :3] if channel_shape else np.dstack([values[1]] * 3)
    if pixel_format == "bgr48le":
        expected = expected[..., ::-1]
    assert frames[1].flags.c_contiguous
    np.testing.assert_array_equal(frames[1], expected, strict=True)


def test_read_frames_scales_10_bit_yuv_to_16_bits(tmp_path):
    images = make_translating_frames(2)
    frames, _ = read_clip(make_clip(tmp_path / "clip.mkv", images, "ffv1", pixel_format="yuv444p10le"))
    assert frames[0].dtype == np.uint16
    np.testing.assert_array_less(np.abs(frames[0] / 257 - images[0]), 2)


@pytest.mark.parametrize("quarter_turn_count", [1, 2, 3])
def test_read_frames_applies_display_rotation(tmp_path, quarter_turn_count):
    images = make_translating_frames(2)
    path = make_clip(tmp_path / "clip.mov", images, "png", pixel_format="rgb24", rotation=90 * quarter_turn_count)
    frames, _ = read_clip(path)
    np.testing.assert_array_equal(frames[1], np.rot90(images[1], quarter_turn_count))


def test_read_frames_applies_size_limit_to_each_frame(tmp_path, monkeypatch):
    small_path = make_clip(tmp_path / "small.h264", make_translating_frames(30, 32, 32, shift=(1, 0)))
    large_path = make_clip(tmp_path / "large.h264", make_translating_frames(30, 48, 48, shift=(1, 0)))
    path = tmp_path / "joined.h264"
    path.write_bytes(small_path.read_bytes() + large_path.read_bytes())
    frames, errors = read_clip(path)
    assert errors == []
    assert [frame.shape[0] for frame in frames.values()] == [32] * 30 + [48] * 30
    monkeypatch.setattr("tfflow.io.limits.MAX_PIXELS", 40 * 40)
    with pytest.raises(InputError, match="48x48 exceeds the limit"):
        read_clip(path)
    with pytest.raises(InputError, match="48x48 exceeds the limit"):
        read_header(large_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("empty.mp4", ""),
        pytest.param("notes.txt", "words\n" * 500, id="notes.txt"),
        ("list.mp4", "ffconcat version 1.0\nfile clip.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nclip.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_read_header_rejects_text_files_and_playlists(tmp_path, name, text):
    make_clip(tmp_path / "clip.ts", make_translating_frames(3))
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: is not a video, or is truncated or corrupt"):
        read_header(tmp_path / name)


def test_read_frames_isolates_threads_and_restores_log_settings(tmp_path, capfd, caplog):
    path = make_clip(tmp_path / "clip.mkv")
    corrupt_path = zero_bytes(path)
    _, intact_errors = read_clip(path)
    _, corrupt_errors = read_clip(corrupt_path)
    with concurrent.futures.ThreadPoolExecutor(max_workers=4) as executor:
        results = list(executor.map(read_clip, [path, corrupt_path] * 4))
    assert [errors for _, errors in results] == [intact_errors, corrupt_errors] * 4

    unfinished_reader = read_frames(corrupt_path)
    next(unfinished_reader)
    del unfinished_reader
    assert av.logging.get_level() is None
    assert av.logging.get_skip_repeated()
    with pytest.raises(av.FFmpegError) as error_info:
        av.open(tmp_path / "missing.mp4")
    assert error_info.value.log is None
    assert capfd.readouterr() == ("", "")
    assert caplog.records == []
