"""The entry point: help, flag files, error reporting and the process settings."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfflow
from tests import samples
from tfflow.cli import process
from tfflow.cli.main import expand_flag_files
from tfflow.training import losses, strategies


@pytest.fixture(autouse=True)
def enter_directory_with_pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.write_pair("a.png", "b.png")


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("flow a.png b.png", "--output is required"),
        ("flow a.png b.png --output=b.png", "overwrite an input"),
        ("flow a.png b.png --output=x.flo --picture=./a.png", "overwrite an input"),
        ("flow a.png b.png --output=x.png --picture=x.png", "overwrite another output"),
        ("flow a.png b.png --output=a.png/x.flo", "not a writable directory"),
        ("flow a.png b.png --output=x.txt", "x.txt"),
        ("flow a.png c.png --output=x.flo", "c.png"),
        ("flow a.png --output=x", "is a single image"),
        ("flow . --output=.", "already used for the frames"),
        ("flow . --output=x.flo", "specify a directory"),
        ("flow a.png b.png --output=x.flo --preset=best", "balanced"),
        ("flow a.png b.png --outptu=x.flo", "outptu"),
        ("flow a.png b.png --flagfile=none.txt", "none.txt"),
        ("train --data=none --workdir=x", "none"),
        ("train --data=none --workdir=x --epochs=0", "--epochs=0"),
        ("convert --dataset=sintel --root=. --output=x", "training/flow"),
        ("evaluate --dataset=images --root=. --json=a.png", "overwrite an input"),
        ("evaluate --dataset=synthetic --model=m.keras --json=m.keras", "overwrite an input"),
        ("export --format=onnx --size=96x64 --model=m.keras --output=m.keras", "overwrite an input"),
        ("flow a.png b.png --output=s3://bucket/x.flo", "must be a local path"),
        ("flow . --output=foo://x", "must be a local path"),
        ("flow a.png b.png --output=x.flo --model=foo://x", "no file system foo://"),
        ("flow a.png b.png --output=b.pfm --mask=b.pfm", "overwrite an input"),
        ("convert --dataset=synthetic --output=foo://x", "no file system foo://"),
        ("train --data=foo://x --workdir=x", "no file system foo://"),
        ("export --output=foo://x", "no file system foo://"),
        ("train --data=x --workdir=x --spec=a.png", "a.png: is corrupt, or is not JSON"),
        ("fly", "unknown command"),
    ],
)
def test_commands_reject_invalid_input_with_one_line_and_write_nothing(
    tmp_path, run_cli_expecting_error, shared_estimator, command_line, expected_message
):
    assert expected_message in run_cli_expecting_error(*command_line.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "b.png"]


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("flow a.png truncated.png --output=x.flo", "truncated.png: is not an image"),
        ("inspect . --output=x.png", ".: has no manifest"),
    ],
)
def test_main_silences_native_logs(monkeypatch, command_line, expected_message):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    Path("truncated.png").write_bytes(Path("a.png").read_bytes()[:900])
    completed = run_python("-m", "tfflow", *command_line.split())
    assert completed.returncode == 1
    assert completed.stderr.startswith(f"tfflow: {expected_message}")
    assert completed.stderr.count("\n") == 1


def test_help_lists_the_flags_of_its_command_without_importing_tensorflow():
    code = """
import sys
from tfflow.cli.main import _COMMAND_SUMMARIES, run_command_line
for command in _COMMAND_SUMMARIES:
    run_command_line([command, "--help"])
    assert command != "flow" or "av" not in sys.modules
assert "tensorflow" not in sys.modules
assert "tifffile" not in sys.modules
"""
    completed = run_python("-c", code)
    assert completed.returncode == 0, completed.stderr
    pages = {page.split()[0]: page for page in completed.stdout.split("usage: tfflow ")[1:]}
    assert "--picture" in pages["flow"]
    assert "--epochs" not in pages["flow"]
    assert "--epochs" in pages["train"]


@pytest.fixture
def train_configs(monkeypatch):
    """Replaces the training run with a function that appends its config to the returned list."""
    configs = []
    monkeypatch.setattr("tfflow.training.run.run_training", lambda _data, _workdir, config, **_: configs.append(config))
    return configs


@pytest.mark.parametrize(("value", "expected_loss"), [("Hinge", "Hinge"), ("hinge", "hinge"), ("HINGE", "hinge")])
def test_enum_flag_ignores_case_unless_a_choice_matches_exactly(
    run_cli, train_configs, monkeypatch, value, expected_loss
):
    monkeypatch.setitem(losses.LOSSES, "Hinge", losses.LOSSES["hinge"])
    run_cli("train", "--data=records", "--workdir=run", f"--loss={value}")
    assert train_configs[0].to_flags()["loss"] == expected_loss


@pytest.mark.parametrize(("flag", "registry"), [("loss", losses.LOSSES), ("strategy", strategies.STRATEGIES)])
def test_train_accepts_a_name_registered_after_a_previous_command(
    run_cli, run_cli_expecting_error, train_configs, monkeypatch, flag, registry
):
    arguments = ("train", "--data=records", "--workdir=run", f"--{flag}=My_variant")
    assert "My_variant" in run_cli_expecting_error(*arguments)
    monkeypatch.setitem(registry, "My_variant", next(iter(registry.values())))
    run_cli(*arguments)
    assert train_configs[0].to_flags()[flag] == "My_variant"


def test_set_library_environment_enables_gpu_memory_growth(monkeypatch):
    environment = {}
    monkeypatch.setattr("os.environ", environment)
    process.set_library_environment()
    assert environment["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


@pytest.mark.parametrize(
    ("configure_fn", "expected_call_count"),
    [(process.configure_training, 1), (process.configure_inference, 1), (process.configure_single_pair_inference, 0)],
)
def test_process_enables_onednn_only_for_long_jobs(monkeypatch, configure_fn, expected_call_count):
    calls = []
    monkeypatch.setattr("tfflow.runtime.onednn.enable_onednn", lambda: calls.append(None))
    configure_fn()
    assert len(calls) == expected_call_count


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("directive", [["--flagfile=outer"], ["-flagfile", "outer"]])
def test_expand_flag_files_reads_nested_files(encoding, newline, directive):
    Path("outer").write_text("--flagfile=inner\n\n  # comment\n--output=é b \n", encoding, newline=newline)
    Path("inner").write_text("// comment\n--gap=2\n--flagfile=outer", encoding, newline=newline)
    expanded = expand_flag_files(["a.mp4", *directive, "--", "--flagfile=name"])
    assert list(expanded) == ["a.mp4", "--gap=2", "--output=é b", "--", "--flagfile=name"]


@pytest.mark.parametrize(
    ("argument", "expected_message"), [("--flagfile=utf16", "utf16: is not UTF-8"), ("--flagfile", "file name")]
)
def test_expand_flag_files_rejects_unusable_files(argument, expected_message):
    Path("utf16").write_text("--gap=2\n", "utf-16")
    with pytest.raises(tfflow.InputError, match=expected_message):
        list(expand_flag_files([argument]))


def test_flow_reads_flags_from_a_file(run_cli, shared_estimator):
    Path("flags.txt").write_bytes(b"\xef\xbb\xbf# comment\r\n--output=x y.npy\r\n")
    run_cli("flow", "a.png", "b.png", "--flagfile=flags.txt")
    assert np.median(samples.compute_epe(np.load("x y.npy"))) < 0.1
