import itertools

import numpy as np
import pytest
import tensorflow as tf

from tfflow.models.patchbatch import patchmatch

SEED = tf.constant([0, 1])


def run_sequential_sweep(descriptors1, descriptors2, initial_flow, search_offsets, *, reverse):
    height, width = descriptors1.shape[:2]
    flow = initial_flow.copy()
    direction = -1 if reverse else 1

    def compute_cost(x, y, target):
        return np.square(descriptors1[y, x] - descriptors2[target[1], target[0]]).sum()

    def try_candidate(x, y, vector):
        target = np.clip((x, y) + vector, 0, (width - 1, height - 1))
        if compute_cost(x, y, target) < compute_cost(x, y, (x, y) + flow[y, x]):
            flow[y, x] = target - (x, y)

    for y, x in itertools.product(range(height)[::direction], range(width)[::direction]):
        if 0 <= x - direction < width:
            try_candidate(x, y, flow[y, x - direction])
        if 0 <= y - direction < height:
            try_candidate(x, y, flow[y - direction, x])
        for offset in search_offsets[y, x]:
            try_candidate(x, y, flow[y, x] + offset)
    return flow


@pytest.mark.parametrize("size", [(9, 14), (13, 5), (1, 6)])
@pytest.mark.parametrize("reverse", [False, True])
def test_run_sweep_matches_sequential_raster_scan(size, reverse):
    descriptors = np.random.default_rng(0).integers(0, 6, (2, *size, 4)).astype(np.float16)  # exact costs, with ties
    initial_flow = patchmatch.sample_initial_flow(SEED, size, radius=(6, 3)).numpy()
    search_offsets = patchmatch.sample_search_offsets(SEED, size, max_radius=5).numpy()
    flow = patchmatch.run_sweep(*descriptors, initial_flow, search_offsets, reverse=tf.constant(reverse)).numpy()
    np.testing.assert_array_equal(
        flow, run_sequential_sweep(*descriptors, initial_flow, search_offsets, reverse=reverse)
    )
    assert (flow != initial_flow).any()


@pytest.mark.parametrize(("max_radius", "expected"), [(5, [5, 2, 1]), (20, [20, 10, 5, 2, 1])])
def test_compute_search_radii_halves_down_to_one(max_radius, expected):
    assert patchmatch.compute_search_radii(max_radius) == expected


def test_sample_search_offsets_spans_each_radius():
    offsets = patchmatch.sample_search_offsets(SEED, (30, 40), max_radius=5).numpy()
    radii = np.array([[5, 5], [2, 2], [1, 1]])
    np.testing.assert_array_equal(offsets.max((0, 1)), radii)
    np.testing.assert_array_equal(offsets.min((0, 1)), -radii)


def test_sample_initial_flow_spans_radius_inside_image():
    flow = patchmatch.sample_initial_flow(SEED, (40, 1242), radius=(500, 10)).numpy()
    targets = flow + np.stack(np.meshgrid(range(1242), range(40)), -1)
    np.testing.assert_array_equal(flow.max((0, 1)), [500, 10])
    np.testing.assert_array_equal(flow.min((0, 1)), [-500, -10])
    np.testing.assert_array_equal(targets.min((0, 1)), [0, 0])
    np.testing.assert_array_equal(targets.max((0, 1)), [1241, 39])
