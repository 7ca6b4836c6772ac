"""Orientation, memory layout, timestamps, aspect ratio and fingerprints of videos and animations."""

import hashlib
import itertools
import struct
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import PIL.Image
import pytest
from av.video.reformatter import VideoReformatter

from tests.io.video_samples import (
    decode_reference_frames,
    list_packet_ranges,
    make_clip,
    read_clip,
    truncate_file,
    zero_bytes,
)
from tests.samples import make_translating_frames
from tfflow import InputError
from tfflow.io.frame_sequence import open_frame_sequence
from tfflow.io.frames import SelectionConfig
from tfflow.io.video.discovery import find_videos
from tfflow.io.video.pixels import Orientation, convert_to_rgb
from tfflow.io.video.reader import read_frames, read_header
from tfflow.io.video.writer import VIDEO_SUFFIXES, write_video
from tfflow.sequence.outputs import write_visualization

FRAMES = make_translating_frames(14, 64, 96, shift=(2, -1))
DISPLAY_TRANSFORMS = {
    (1, 0, 0, 1): lambda image: image,
    (-1, 0, 0, 1): np.fliplr,
    (1, 0, 0, -1): np.flipud,
    (-1, 0, 0, -1): lambda image: np.rot90(image, 2),
    (0, -1, 1, 0): np.rot90,
    (0, 1, -1, 0): lambda image: np.rot90(image, -1),
    (0, 1, 1, 0): lambda image: image.swapaxes(0, 1),
    (0, -1, -1, 0): lambda image: np.rot90(image, 2).swapaxes(0, 1),
}


def set_display_matrix(path, a, b, c, d):
    data = bytearray(path.read_bytes())
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a << 16, b << 16, 0, c << 16, d << 16)
    path.write_bytes(data)


def insert_bitstream_mirroring(path, output_path):
    """Copies an H.264 video, and adds a horizontal flip to its bitstream rather than to its container."""
    with av.open(path) as container, av.open(output_path, "w") as output_container:
        stream = container.streams.video[0]
        output_stream = output_container.add_stream_from_template(stream)
        inserter = av.BitStreamFilterContext("h264_metadata=display_orientation=insert:flip=horizontal", stream)
        for packet in container.demux(stream):
            for filtered_packet in inserter.filter(packet if packet.size else None):
                filtered_packet.stream = output_stream
                output_container.mux(filtered_packet)
    return output_path


def concatenate_files(path, parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def assert_frames_equal(path, expected, *, frame_rate=24, start=0):
    frames = list(read_frames(path, start))
    assert [frame for frame in frames if isinstance(frame, InputError)] == []
    indices = np.arange(start, len(expected))
    np.testing.assert_array_equal([frame.frame_index for frame in frames], indices)
    np.testing.assert_array_equal([frame.pixels for frame in frames], expected[start:])
    np.testing.assert_allclose([frame.timestamp_seconds for frame in frames], indices / frame_rate, atol=1e-3)


@pytest.mark.parametrize("matrix", DISPLAY_TRANSFORMS)
def test_read_frames_applies_container_display_matrix(tmp_path, matrix):
    path = make_clip(tmp_path / "clip.mov", FRAMES[:2], "png", pixel_format="rgb24")
    set_display_matrix(path, *matrix)
    assert_frames_equal(path, [DISPLAY_TRANSFORMS[matrix](frame) for frame in FRAMES[:2]])


@pytest.mark.parametrize("suffix", ["h264", "mkv"])
@pytest.mark.parametrize("start", [0, 13])
def test_read_frames_applies_bitstream_display_matrix_to_every_frame(tmp_path, suffix, start):
    source = make_clip(tmp_path / f"source.{suffix}", FRAMES)
    path = insert_bitstream_mirroring(source, tmp_path / f"mirrored.{suffix}")
    assert_frames_equal(path, [np.fliplr(frame) for frame in decode_reference_frames(source)], start=start)


@pytest.mark.parametrize(
    "pixel_format",
    ["rgb24", "bgra", "gray", "yuv444p", "yuv444p10le", "gray16le", "gray12be", "rgb48le", "gbrp16le", "grayf32le"],
)
def test_pixel_conversion_handles_negative_line_size(pixel_format):
    frame = av.VideoFrame.from_ndarray(FRAMES[0][:, :45]).reformat(format=pixel_format)
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=pixel_format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("vflip"), graph.add("buffersink")).configure()
    graph.push(frame)
    flipped = graph.pull()
    assert flipped.planes[0].line_size < 0
    expected = convert_to_rgb(frame, VideoReformatter(), Orientation())[::-1]
    np.testing.assert_array_equal(convert_to_rgb(flipped, VideoReformatter(), Orientation()), expected, strict=True)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("avi", "libx264"), ("avi", "mpeg4"), ("asf", "libx264"), ("h264", "libx264")]
)
@pytest.mark.parametrize("start", [0, 7])
def test_read_frames_times_b_frames_without_presentation_timestamps(tmp_path, suffix, codec, start):
    path = make_clip(tmp_path / f"clip.{suffix}", FRAMES * 3, codec, frame_rate=30)
    assert_frames_equal(path, decode_reference_frames(path), frame_rate=30, start=start)


def make_segments(directory, suffix, codec, *, offsets=(0, 0, 0)):
    """Encodes one file for each start time in `offsets`, in frames."""
    return [
        make_clip(
            directory / f"{index}.{suffix}",
            FRAMES[index:] + FRAMES[:index],
            codec,
            frame_rate=25,
            timestamps_ms=[40 * (offset + frame_index) for frame_index in range(len(FRAMES))],
            container_options={"avoid_negative_ts": "disabled"},
        )
        for index, offset in enumerate(offsets)
    ]


@pytest.mark.parametrize("offsets", [(0, 0, 0), (0, 14, 28), (5000, 0, 9000), (0, 17, 60)], ids=str)
@pytest.mark.parametrize(("suffix", "codec"), [("ts", "libx264"), ("m2ts", "libx264"), ("ts", "libx265")])
def test_read_frames_joins_concatenated_ts(tmp_path, suffix, codec, offsets):
    parts = make_segments(tmp_path, suffix, codec, offsets=offsets)
    expected = list(itertools.chain.from_iterable(map(decode_reference_frames, parts)))
    path = concatenate_files(tmp_path / f"joined.{suffix}", parts)
    assert_frames_equal(path, expected, frame_rate=25)
    assert_frames_equal(path, expected, frame_rate=25, start=20)


@pytest.mark.parametrize(
    ("suffix", "codec", "audio_seconds"), [("ts", "mpeg2video", 0), ("vob", "mpeg2video", 0), ("ts", "libx264", 0.6)]
)
def test_read_frames_joins_concatenated_mpeg2_and_audio(tmp_path, suffix, codec, audio_seconds):
    part = make_clip(tmp_path / f"part.{suffix}", FRAMES, codec, audio_seconds=audio_seconds, frame_rate=25)
    path = concatenate_files(tmp_path / f"joined.{suffix}", [part] * 3)
    assert_frames_equal(path, decode_reference_frames(part) * 3, frame_rate=25)


def test_read_frames_reports_ts_segment_in_another_codec(tmp_path):
    parts = [make_clip(tmp_path / f"{codec}.ts", FRAMES, codec) for codec in ("libx264", "mpeg2video")]
    _, errors = read_clip(concatenate_files(tmp_path / "joined.ts", parts))
    assert len(errors) == 1


def test_read_frames_keeps_indices_after_corruption_in_concatenated_ts(tmp_path):
    part = make_clip(tmp_path / "part.ts")
    path = concatenate_files(tmp_path / "joined.ts", [part] * 3)
    frames, errors = read_clip(zero_bytes(path, list_packet_ranges(path)[80][0], 188 * 16))
    assert len(errors) == 1
    assert max(frames) == 179
    expected = decode_reference_frames(part) * 3
    np.testing.assert_array_equal(list(frames.values()), [expected[index] for index in frames])


@pytest.mark.parametrize(
    ("suffix", "codec", "pixel_format", "size"),
    [
        ("h264", "libx264", "yuv420p", (32, 48)),
        ("mjpeg", "mjpeg", "yuvj420p", (32, 48)),
        ("dv", "dvvideo", "yuv420p", (576, 720)),
        ("vob", "mpeg2video", "yuv420p", (32, 48)),
        ("gif", "gif", "rgb8", (32, 48)),
    ],
)
def test_read_frames_reads_raw_streams(tmp_path, suffix, codec, pixel_format, size):
    path = make_clip(
        tmp_path / f"clip.{suffix}", make_translating_frames(4, *size), codec, pixel_format=pixel_format, frame_rate=25
    )
    assert_frames_equal(path, decode_reference_frames(path), frame_rate=25)
    assert read_header(path).frame_rate == 25
    assert read_header(path).frame_count <= 4


def write_animation(path):
    images = [PIL.Image.fromarray(frame[..., 0]).convert("RGB") for frame in FRAMES[:5]]
    images[0].save(path, save_all=True, append_images=images[1:], duration=100, loop=0, lossless=True)
    return path


@pytest.mark.parametrize("suffix", ["png", "apng", "webp", "gif"])
def test_open_frame_sequence_reads_animation(tmp_path, suffix):
    sequence = open_frame_sequence(write_animation(tmp_path / f"animation.{suffix}"))
    frames = [frame for _, frame in sequence.read_frames(start=1)]
    np.testing.assert_array_equal([frame.pixels[..., 1] for frame in frames], np.stack(FRAMES)[1:5, ..., 0])
    np.testing.assert_allclose([frame.timestamp_seconds for frame in frames], [0.1, 0.2, 0.3, 0.4])
    assert sequence.frame_rate == 10


@pytest.mark.parametrize("suffix", ["png", "webp", "gif"])
def test_open_frame_sequence_reports_truncated_animation(tmp_path, suffix):
    path = truncate_file(write_animation(tmp_path / f"animation.{suffix}"), fraction=0.7)
    with pytest.raises(InputError, match=r": is .*truncated"):
        raise list(open_frame_sequence(path).read_frames())[-1]


@pytest.mark.parametrize("suffix", ["png", "webp", "gif"])
def test_find_videos_lists_truncated_animation(tmp_path, suffix):
    path = truncate_file(write_animation(tmp_path / f"animation.{suffix}"), fraction=0.7)
    assert path in find_videos(tmp_path, excluded_paths=[]).values()


@pytest.mark.parametrize("suffix", VIDEO_SUFFIXES)
def test_write_video_stores_pixel_aspect_ratio(tmp_path, suffix):
    path = tmp_path / f"clip{suffix}"
    write_video(path, FRAMES[:2], frame_rate=24, pixel_aspect_ratio=Fraction(4, 3))
    assert open_frame_sequence(path).read_pixel_aspect_ratio() == Fraction(4, 3)


def test_pixel_aspect_ratio_is_inverted_by_transposition(tmp_path):
    path = tmp_path / "clip.mp4"
    write_video(path, FRAMES[:2], frame_rate=24, pixel_aspect_ratio=Fraction(4, 3))
    set_display_matrix(path, 0, 1, -1, 0)
    assert open_frame_sequence(path).read_pixel_aspect_ratio() == Fraction(3, 4)


def test_flow_visualization_keeps_input_pixel_aspect_ratio(tmp_path):
    write_video(tmp_path / "input.mp4", FRAMES[:2], frame_rate=24, pixel_aspect_ratio=Fraction(16, 11))
    flow = np.ones((64, 96, 2), np.float32)
    sequence = open_frame_sequence(tmp_path / "input.mp4")
    outputs = SimpleNamespace(sequence=sequence, selection=SelectionConfig(), read_flow=lambda _: flow)
    write_visualization(outputs, [0], tmp_path / "output.mp4", scale=1.0)
    with av.open(tmp_path / "output.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(16, 11)


def compute_0_4_0_fingerprint(path):
    """Computes the fingerprint that release 0.4.0 stored for any video."""
    status = path.stat()
    text = f"[('{path.name}', {status.st_size}, {status.st_mtime_ns})]"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("matrix", DISPLAY_TRANSFORMS)
def test_compute_fingerprint_differs_from_0_4_0_only_for_mirroring_matrix(tmp_path, matrix):
    path = make_clip(tmp_path / "clip.mov", FRAMES[:2], "png", pixel_format="rgb24")
    set_display_matrix(path, *matrix)
    is_rotation = np.linalg.det(np.reshape(matrix, (2, 2))) > 0
    is_unchanged = open_frame_sequence(path).compute_fingerprint() == compute_0_4_0_fingerprint(path)
    assert is_unchanged == is_rotation


def test_compute_fingerprint_differs_from_0_4_0_for_bitstream_mirroring(tmp_path):
    path = make_clip(tmp_path / "source.mkv", FRAMES)
    mirrored_path = insert_bitstream_mirroring(path, tmp_path / "mirrored.mkv")
    assert open_frame_sequence(path).compute_fingerprint() == compute_0_4_0_fingerprint(path)
    assert open_frame_sequence(mirrored_path).compute_fingerprint() != compute_0_4_0_fingerprint(mirrored_path)


def test_compute_fingerprint_detects_mirroring_after_corrupt_first_frame(tmp_path):
    path = make_clip(tmp_path / "clip.mp4", FRAMES)
    set_display_matrix(path, -1, 0, 0, 1)
    corrupt_path = zero_bytes(path, *list_packet_ranges(path)[0])
    assert open_frame_sequence(corrupt_path).compute_fingerprint() != compute_0_4_0_fingerprint(corrupt_path)
