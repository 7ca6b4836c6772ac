"""Wrote 0.3.0.tar.xz. It runs only in a checkout of commit 4a64544: python write_0.3.0.py NEW_FOLDER."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests import samples
from tfflow.cli.main import main
from tfflow.io.images import write_image
from tfflow.training import workdir

BRIEF = "--data=records --init=shipped --steps_per_epoch=2 --anchors=16 --validation_pairs=1 --nopanels"


def tfflow(line):
    assert main(line.split()) == 0


def keep_first_epoch(save):
    def save_and_copy(checkpoint, epoch, logs):
        save(checkpoint, epoch, logs)
        if epoch == 0:
            shutil.copytree("whole_run", "half_run")

    return save_and_copy


Path(sys.argv[1]).mkdir()
os.chdir(sys.argv[1])
tfflow("convert --dataset=synthetic --pairs=4 --height=32 --width=64 --triplets_per_pair=64 --output=records")
tfflow(f"train {BRIEF} --workdir=finished_run --stage=refiner --epochs=1 --learning_rate=0.01")
tfflow("evaluate --dataset=synthetic --pairs=3 --height=64 --width=96 --model=finished_run --json=scores.json")
tfflow("export --model=finished_run --preset=fast --output=export")

workdir.Checkpoint.on_epoch_end = keep_first_epoch(workdir.Checkpoint.on_epoch_end)
tfflow(f"train {BRIEF} --workdir=whole_run --epochs=2 --reference_epoch=1")
ends = {name: array.ravel()[:8].tolist() for name, array in np.load("whole_run/descriptors.npz").items()}
Path("whole_run.json").write_text(json.dumps(ends))
shutil.rmtree("whole_run")

for index, frame in enumerate(samples.sliding(5, 40, 56, (3, -2))):
    write_image(f"frames/{index}.png", frame)
    os.utime(f"frames/{index}.png", (0, 1_700_000_000))  # whole seconds, which an archive keeps
tfflow("flow frames --model=finished_run --output=whole_clip")
shutil.copytree("whole_clip", "half_clip", ignore=shutil.ignore_patterns("000000[23]_*"))

for events in Path().glob("*/logs/*"):  # their names hold the machine's
    events.rename(events.with_name("events.out.tfevents.0.v2"))
names = sorted(path.name for path in Path().iterdir())
subprocess.run(["tar", "--owner=0", "--group=0", "-I", "xz -9e", "-cf", "0.3.0.tar.xz", *names], check=True)
