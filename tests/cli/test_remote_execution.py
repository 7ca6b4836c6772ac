"""Jobs on Apache Beam, and directories on file systems other than the local one."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import tfflow
from tests import samples
from tfflow.io.images import write_image
from tfflow.io.video.writer import write_video

IN_PROCESS_BEAM = "--beam_options=--runner=FnApiRunner"
MULTIPROCESS_BEAM = f"{IN_PROCESS_BEAM} --direct_running_mode=multi_processing --direct_num_workers=2"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_frames(directory, frames):
    for index, frame in enumerate(frames):
        write_image(directory / f"{index}.png", frame)


def test_convert_writes_the_same_records_on_beam(tmp_path, run_cli):
    root = samples.write_kitti(tmp_path / "kitti", pair_count=12)
    (root / "training/image_2/000004_11.png").write_bytes(b"corrupt")
    arguments = ("convert", "--dataset=kitti2015", f"--root={root}")
    run_cli(*arguments, f"--output={tmp_path / 'local'}")
    assert "000004_11.png" in run_cli(*arguments, f"--output={tmp_path / 'beam'}", MULTIPROCESS_BEAM).err
    beam_files = read_files(tmp_path / "beam")
    assert beam_files == read_files(tmp_path / "local")
    assert len(beam_files) == 4


@pytest.mark.parametrize(
    ("source", "beam_flag"), [("frames", MULTIPROCESS_BEAM), ("clip.avi", IN_PROCESS_BEAM)], ids=["frames", "video"]
)
def test_flow_on_beam_recomputes_only_the_missing_files(tmp_path, run_cli, shared_estimator, source, beam_flag):
    frames = samples.make_translating_frames(7)
    write_video(tmp_path / "clip.avi", frames, frame_rate=24)
    write_frames(tmp_path / "frames", frames)
    arguments = ("flow", tmp_path / source, f"--output={tmp_path / 'out'}", "--preset=fast")
    run_cli(*arguments)
    paths = sorted((tmp_path / "out").glob("*.flo"))
    local_flows = [tfflow.read_flow(path)[0] for path in paths]
    modification_time = paths[3].stat().st_mtime_ns
    for index in (1, 2, 5):
        paths[index].unlink()

    assert "wrote 6 flow files" in run_cli(*arguments, beam_flag).out
    np.testing.assert_allclose([tfflow.read_flow(path)[0] for path in paths], local_flows, atol=1e-3)
    assert len(read_files(tmp_path / "out")) == 6 + 2  # with the metadata and the statistics
    assert paths[3].stat().st_mtime_ns == modification_time


def test_flow_on_beam_reports_input_errors_in_one_line(tmp_path, run_cli_expecting_error, shared_estimator):
    write_frames(tmp_path / "frames", samples.make_translating_frames(3))
    (tmp_path / "frames/1.png").write_bytes(b"corrupt")
    arguments = ("flow", tmp_path / "frames", f"--output={tmp_path / 'out'}")
    assert "1.png: is not an image" in run_cli_expecting_error(*arguments, IN_PROCESS_BEAM)
    unknown_runner = "--beam_options=--runner=Nowhere"
    assert unknown_runner in run_cli_expecting_error(*arguments, unknown_runner)


def test_convert_rejects_an_unknown_beam_option(tmp_path, run_cli_expecting_error):
    beam_flag = f"{IN_PROCESS_BEAM} --direct_num_wrokers=2"
    message = run_cli_expecting_error("convert", "--dataset=synthetic", f"--output={tmp_path}", beam_flag)
    assert "no option --direct_num_wrokers=2" in message


def test_beam_jobs_do_not_depend_on_the_working_directory(tmp_path, run_cli, shared_estimator, monkeypatch):
    worker_directory = tmp_path / "worker"
    worker_directory.mkdir()

    def map_in_worker_directory(function, jobs, *, beam_options, output_directory):
        with contextlib.chdir(worker_directory):
            return [function(job) for job in jobs]

    monkeypatch.setattr("tfflow.sequence.runner.map_with_beam", map_in_worker_directory)
    monkeypatch.setattr("data_prep.convert.map_with_beam", map_in_worker_directory)
    monkeypatch.chdir(samples.write_sintel(tmp_path))
    assert "2 flow files" in run_cli("flow", "training/clean/cave", "--output=flows", IN_PROCESS_BEAM).out
    assert "train: 4 pairs" in run_cli("convert", "--dataset=sintel", "--root=.", "--output=out", IN_PROCESS_BEAM).out
    assert list(worker_directory.iterdir()) == []


def test_convert_train_and_export_work_on_any_gfile_file_system(run_cli, light_presets):
    run_cli("convert", "--dataset=synthetic", "--pairs=3", "--height=64", "--width=96", "--output=ram://records")
    locations = ("--data=ram://records", "--workdir=ram://run", "--stage=descriptors")
    train_arguments = ("train", *locations, "--init=shipped", "--nopanels", "--epochs=1", "--steps_per_epoch=2")
    assert "epoch 1/1" in run_cli(*train_arguments).out
    assert "epoch 1/" not in run_cli(*train_arguments).out
    run_cli("export", "--model=ram://run/best", "--preset=fast", "--output=ram://served")
    image1, image2 = samples.make_shifted_pair()
    signature = tf.saved_model.load("ram://served/1").signatures["tensors"]
    flow = signature(first=tf.constant(image1[None]), second=tf.constant(image2[None]))["flow"]
    assert np.median(samples.compute_epe(flow[0])) < 0.3
