"""The temporal order of image files."""

from pathlib import Path

import numpy as np
import pytest

from tfflow import InputError
from tfflow.io.frame_order import sort_frame_paths


def shuffle_and_sort_stems(stems, *, seed=0):
    paths = [Path(f"{stem}.png") for stem in np.random.default_rng(seed).permutation(stems)]
    return [path.stem for path in sort_frame_paths(paths)]


@pytest.mark.parametrize(
    "names",
    [
        "f2 F9 f10 f100",
        "frame-2 frame-9 frame-10",
        "a b c",
        "0.0 0.25 0.5 0.75",
        "0 0.25 0.5 0.75 1",
        "t0,5 t0,75 t1,0 t1,25",
        "0.1 0.11 0.12 0.13 0.14 0.15 0.16 0.17 0.18 0.19 0.2",
        "1700000000.466 1700000000.5 1700000000.5331 1700000000.9 1700000001.03",
        "2024-05-01T10-15-59.96 2024-05-01T10-16-00 2024-05-01T10-16-00.04 2024-05-01T10-16-00.2",
        "0.050 0.100 0.150",
        "t=1e-05 t=5e-05 t=0.0001",
        "z-10 z-5 z0 z5",
        "t_-10 t_-5 t_-1",
        "-1.5 -1.25 -1.0 -0.75",
        "cam1.1 cam1.2 cam1.9 cam1.10 cam1.11",
        "frame.9 frame.10 frame.11",
        "take1_9 take1_10 take2_1",
    ],
)
def test_sort_frame_paths_orders_integers_and_decimals(names):
    assert shuffle_and_sort_stems(names.split()) == names.split()


@pytest.mark.parametrize("seed", range(20))
def test_sort_frame_paths_orders_unpadded_timestamps(seed):
    rng = np.random.default_rng(seed)
    start = rng.choice([0, 7, 1.7e9])
    step = rng.choice([0.001, 0.01, 0.04, 1 / 30, 0.25, 1.5])
    names = [f"t_{round(float(start + index * step), 4)}" for index in range(rng.integers(3, 300))]
    assert shuffle_and_sort_stems(names, seed=seed) == names


@pytest.mark.parametrize("names", ["v1.9 v1.10", "v1.8 v1.9 v1.10 v1.11", "shot1.8 shot1.9 shot1.11"])
def test_sort_frame_paths_rejects_ambiguous_order(names):
    with pytest.raises(InputError, match=r"ambiguous: \w+1\.[89]\.png comes before \w+1\.1[01]\.png as a counter"):
        shuffle_and_sort_stems(names.split())


@pytest.mark.parametrize("duplicate_name", ["1.jpg", "01.png", "1.PNG"])
def test_sort_frame_paths_rejects_duplicate_frame_numbers(duplicate_name):
    with pytest.raises(InputError, match=f"1.png: names the same frame as {duplicate_name}"):
        sort_frame_paths([Path(name) for name in ("0.png", "1.png", duplicate_name)])
