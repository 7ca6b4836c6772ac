"""Grid sampling, the normalized median test and quiver plots."""

import numpy as np
import pytest

from tests.samples import make_constant_flow
from tfflow.evaluation.quiver import render_quiver
from tfflow.evaluation.vectors import GridConfig, compute_median_residuals, sample_vectors

CONFIDENCE = np.ones((64, 96), np.float32)


def test_sample_vectors_converts_positions_and_velocities_to_physical_units():
    y, x = np.mgrid[:40, :70].astype(np.float32)
    config = GridConfig(grid_spacing=20, pixel_size=0.5, time_step=0.1)
    grid = sample_vectors(np.dstack([y, -2 * x]), x / 100, None, config, frame_gap=2)
    np.testing.assert_array_equal(grid.x, [[5, 15, 25]] * 2)
    np.testing.assert_array_equal(grid.y, [[5] * 3, [15] * 3])
    np.testing.assert_allclose(grid.u, [[25] * 3, [75] * 3])
    np.testing.assert_allclose(grid.v, [[-50, -150, -250]] * 2)
    np.testing.assert_allclose(grid.confidence, [[0.1, 0.3, 0.5]] * 2)


def test_compute_median_residuals_matches_a_calculated_value():
    u = [[1, 2, 3], [4, 15, 5], [6, 7, 8]]  # The median is 4.5, and the median deviation 2, so the ratio is 10.5 / 2.1.
    v = [[0, 0, 0], [0, -1.2, 0], [0, 0, 0]]  # The ratio is 1.2 / 0.1.
    assert compute_median_residuals(np.dstack([u, v]))[1, 1] == pytest.approx(13)


@pytest.mark.parametrize("pixel_size", [1e-6, 1e3])
def test_sample_vectors_flags_only_spurious_vectors_in_any_unit(pixel_size):
    y, x = np.mgrid[:64, :96].astype(np.float32)
    flow = np.dstack([0.005 * y, -0.002 * x])
    flow[24, 56] += (1, 0)
    flow[8, 8] += (0, -1)
    grid = sample_vectors(flow, CONFIDENCE, None, GridConfig(pixel_size=pixel_size))
    np.testing.assert_array_equal(np.argwhere(grid.outlier), [(0, 0), (1, 3)])


def test_sample_vectors_excludes_masked_points_from_the_median_test():
    valid_mask = np.ones((64, 96), bool)
    valid_mask[:16] = False
    valid_mask[:, 32:80] = False
    flow = make_constant_flow() * valid_mask[..., None]
    grid = sample_vectors(flow, CONFIDENCE, valid_mask, GridConfig())
    np.testing.assert_array_equal(np.isnan(grid.u), ~valid_mask[8::16, 8::16])
    np.testing.assert_array_equal(grid.median_residual[1:, :2], 0)
    assert np.isnan(grid.median_residual[:, 2:]).all()
    assert not grid.outlier.any()


def test_sample_vectors_returns_the_center_if_the_spacing_exceeds_the_frame():
    grid = sample_vectors(make_constant_flow(), CONFIDENCE, None, GridConfig(grid_spacing=500))
    assert (grid.x.item(), grid.y.item()) == (48, 32)


def test_render_quiver_draws_an_outlier_in_red_in_its_direction():
    flow = make_constant_flow((4, 0)).copy()
    flow[24, 56] = (3, -3)
    grid = sample_vectors(flow, CONFIDENCE, None, GridConfig(pixel_size=1e-3))
    plot = render_quiver(grid, np.zeros((64, 96, 3), np.uint8), pixel_size=1e-3)
    rows, columns = np.nonzero((plot == (255, 0, 0)).all(axis=-1))
    assert np.corrcoef(columns, rows)[0, 1] < -0.9
    assert (plot == (255, 255, 0)).all(axis=-1).sum() > 10 * len(rows)
