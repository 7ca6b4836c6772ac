"""Writes 0.4.0.tar.xz. It runs only in a checkout of commit dece013: python write_0.4.0.py NEW_DIRECTORY.

The archive's `expected` directory holds what 0.4.0 computed from the other files. All networks are small and have
weights of their own. Only two things depend on 0.4.0's pretrained refiner: the flow of `descriptors_run`, and the hash
that identifies the scores in `ablation`.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from tfflow.model import spec, weights
from tfflow.model.v1 import pyramid as v1_pyramid
from tfflow.model.v1 import refiner as v1_refiner
from tfflow.model.v1 import spec as v1_spec

import tfflow
from tests import samples
from tfflow.cli.main import main
from tfflow.io.images import write_image
from tfflow.training import workdir

COMMON_FLAGS = "--data=records --anchors=64 --validation_pairs=1"
ABLATION_FLAGS = f"{COMMON_FLAGS} --epochs=1 --steps_per_epoch=4"
ABLATION_DEFAULTS = "--loss=hinge_sd --turns --rescale_group=256 --reference_epoch=1"

# The descriptors have as many channels as the pretrained refiner reads.
PYRAMID = spec.PyramidSpec(
    (
        spec.Describer(4, widths=(16,), depths=(1,), channels=16),
        spec.Describer(8, widths=(16, 16), depths=(0, 1), channels=16),
        spec.Describer(16, widths=(8, 16, 16), depths=(0, 0, 0), channels=24),
    )
)
# It has every kind of layer that the default refiner has. Equal widths let a swap of layers pass any shape check.
REFINER = spec.RefinerSpec(
    tuple(dataclasses.replace(level, widths=(8, 8)) for level in spec.REFINER.levels),
    spec.Polish(width=8, depth=1),
)


def run_command(line):
    assert main(line.split()) == 0


def write_json(path, content):
    Path(path).write_text(json.dumps(content))


def write_records():
    run_command("convert --dataset=synthetic --pairs=8 --height=64 --width=96 --triplets_per_pair=64 --output=records")
    hashes = {}
    for split in ("train", "validation"):
        hashes[split] = [
            {
                field: hashlib.sha256(getattr(record, field).numpy().tobytes()).hexdigest()
                for field in ("first", "second", "flow", "triplets")
            }
            for record in tfflow.read_records("records", split)
        ]
    write_json("expected/records.json", hashes)


def write_finished_run(name, flags):
    run_command(f"train {COMMON_FLAGS} --nopanels --workdir={name} --epochs=1 --learning_rate=0.005 {flags}")
    run_command(f"evaluate --dataset=kitti2015 --root=kitti --model={name} --json=expected/{name}.json")
    run_command(f"flow frames/0.png frames/1.png --model={name} --output=expected/{name}.flo")


def write_half_run():
    save_epoch = workdir.Checkpoint.on_epoch_end

    def save_and_copy(checkpoint, epoch, logs):
        save_epoch(checkpoint, epoch, logs)
        if epoch == 0:
            shutil.copytree("whole_run", "half_run")

    flags = "--stage=joint --spec=joint_spec.json --epochs=2 --steps_per_epoch=3 --learning_rate=0.01"
    with mock.patch.object(workdir.Checkpoint, "on_epoch_end", save_and_copy):
        run_command(f"train {COMMON_FLAGS} --nopanels --workdir=whole_run {flags}")
    shutil.copytree("whole_run", "expected/whole_run", ignore=shutil.ignore_patterns("best", "logs", "checkpoint.npz"))
    shutil.rmtree("whole_run")


def write_half_clip():
    """Keeps the files and rows of the first 2 of 4 pairs."""
    run_command("flow frames --model=spec_run --output=expected/whole_clip --table=expected/whole_clip.csv")
    shutil.copytree("expected/whole_clip", "half_clip", ignore=shutil.ignore_patterns("000000[23]_*"))
    rows_path = Path("half_clip/.tfflow.rows")
    rows = rows_path.read_text().split("\n")[1:]
    rows_path.write_text("".join(f"\n{row}" for row in rows if json.loads(row)[0] < 2))


def write_ablation():
    """Keeps all scores of the first run, and those of the second run up to the first of its 2 pairs."""
    for strategy in ("baseline", "spci"):  # `ablate` has no --spec, but accepts runs that are already trained
        flags = f"--workdir=ablation/{strategy}_seed0 --strategy={strategy} --spec=pyramid_spec.json --nopanels"
        run_command(f"train {ABLATION_FLAGS} {ABLATION_DEFAULTS} {flags}")
    flags = "--workdir=ablation --score=kitti2015=kitti --variants=baseline,spci --seeds=1 --samples=50"
    run_command(f"ablate {ABLATION_FLAGS} {flags}")
    Path("ablation/ablation.json").rename("expected/ablation.json")
    Path("ablation/ablation.md").unlink()
    Path("ablation/ablation.png").unlink()
    scores_path = Path("ablation/spci_seed0/scores.json")
    scores = json.loads(scores_path.read_text())
    write_json(scores_path, scores | {"pairs": scores["pairs"][:1]})


def build_v1_model():
    """Builds a small model of the 0.3.0 family, with noise on every weight."""
    levels = tuple(
        dataclasses.replace(level, widths=(8, 8), direct_width=8, context_widths=(8,) * len(level.context_widths))
        for level in v1_spec.FIRST_REFINER.levels
    )
    networks = {
        weights.DESCRIPTORS: v1_pyramid.Pyramid(v1_spec.PyramidSpec((16,) * 5, (2, 4, 8), (16, 16, 16)), 0),
        weights.REFINER: v1_refiner.Refiner(dataclasses.replace(v1_spec.FIRST_REFINER, levels=levels), 0),
    }
    generator = np.random.default_rng(0)
    for name, network in networks.items():
        for variable in network.weights:
            variable.assign_add(generator.normal(0, 0.03, variable.shape).astype(np.float32))
        weights.save_network(Path("v1_run", name), network)
    model = tfflow.load_model("v1_run", "fast")
    shutil.rmtree("v1_run")
    return model


def build_user_model(flow_model):
    """Wraps `flow_model` as docs/keras.md shows, behind a layer with the user's own weights."""
    flow_model.trainable = False
    image1 = keras.Input((64, 96, 3))
    image2 = keras.Input((64, 96, 3))
    color_transform = keras.layers.Conv2D(3, 1)
    fields = flow_model([color_transform(image1), color_transform(image2)])
    color_transform.kernel.assign(np.float32([[[[0.8, 0.1, 0.0], [0.2, 0.7, 0.3], [0.0, 0.2, 0.7]]]]))
    aligned = tfflow.layers.Warp()([image2, fields["flow"]])
    return keras.Model([image1, image2], fields | {"aligned": aligned})


def write_keras_files(frames):
    inputs = [np.float32(frame[None]) for frame in frames[:2]]
    np.save("keras_inputs.npy", inputs)
    models = {
        "user_model": build_user_model(tfflow.load_model("spec_run", "fast")),
        "flow_model": tfflow.load_model("spec_run"),
        "user_model_v1": build_user_model(build_v1_model()),
    }
    for name, model in models.items():
        np.savez(f"expected/{name}.npz", **{key: value.numpy() for key, value in model(inputs).items()})
        model.save(f"{name}.keras")


def write_archive():
    assert Path(tfflow.__file__).parents[1] == Path.cwd(), f"imported {tfflow.__file__}, outside this checkout"
    Path(sys.argv[1], "expected").mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_json("pyramid_spec.json", dataclasses.asdict(PYRAMID))
    write_json("joint_spec.json", {"pyramid": dataclasses.asdict(PYRAMID), "refiner": dataclasses.asdict(REFINER)})
    samples.kitti(Path("kitti"), count=2)
    frames = samples.sliding(5, 64, 96, (5, -2))
    for index, frame in enumerate(frames):
        write_image(f"frames/{index}.png", frame)
        os.utime(f"frames/{index}.png", (0, 1_700_000_000))  # tar stores whole seconds

    write_records()
    write_finished_run("descriptors_run", "--spec=pyramid_spec.json --steps_per_epoch=100")
    write_finished_run("spec_run", "--stage=joint --spec=joint_spec.json --steps_per_epoch=100")
    write_half_clip()
    write_keras_files(frames)
    write_ablation()
    write_half_run()

    for events_path in list(Path().glob("**/logs/events.*")):  # their names include the host name
        events_path.rename(events_path.with_name("events.out.tfevents.0.v2"))
    names = sorted(path.name for path in Path().iterdir())
    subprocess.run(["tar", "--owner=0", "--group=0", "-I", "xz -9e", "-cf", "0.4.0.tar.xz", *names], check=True)


write_archive()
