import numpy as np
import pytest

from data_prep.synthetic.generator import generate_scene
from tests import samples
from tfflow.ops.normalization import normalize_image


def _compute_correlation(array1, array2):
    return np.corrcoef(np.ravel(array1), np.ravel(array2))[0, 1]


@pytest.mark.parametrize("index", range(3))
def test_normalize_image_only_standardizes_image_without_outliers(index):
    image = generate_scene(seed=3, index=index, size=(64, 96)).image1
    np.testing.assert_allclose(normalize_image(image[None])[0], (image - image.mean()) / image.std(), atol=1e-3)


@pytest.mark.parametrize("sentinels", [(1e20,), (9.97e36,), (-3.4e38,), (-99999,), (3.4e38, -3.4e38), (-9999, -1e30)])
@pytest.mark.parametrize("column_count", [0, 5, 33])
def test_normalize_image_keeps_contrast_beside_no_data_values(sentinels, column_count):
    clean_image = samples.make_texture(64, 96).astype(np.float32) / 4
    image = clean_image.copy()
    for index, sentinel in enumerate(sentinels):
        first_column = 40 * index
        image[3, first_column] = sentinel
        image[:, first_column : first_column + column_count] = sentinel
    normalized = normalize_image(image[None])[0].numpy()
    assert np.abs(normalized).max() < 15
    assert normalized[:, 75:].std() > 0.05
    assert _compute_correlation(normalized[:, 75:], clean_image[:, 75:]) > 0.9999


def test_normalize_image_keeps_texture_of_small_object_on_flat_background():
    image = np.random.default_rng(0).integers(10, 12, (480, 640, 3))
    image[200:224, 300:324] = samples.make_texture(24, 24)
    assert _compute_correlation(normalize_image(image[None]), image) > 0.9999


@pytest.mark.parametrize("seed", range(20))
def test_normalize_image_is_finite_for_finite_input(seed):
    rng = np.random.default_rng(seed)
    extreme_values = [-3.4e38, -1e30, -1, -1e-40, 0, 1e-38, 1e-30, 1, 1.0000001, 1e19, 3.4e38]
    intensities = rng.choice(extreme_values, size=rng.integers(1, 5))
    image = rng.choice(intensities, size=(2, 5, 9, 3)).astype(np.float32)
    assert np.isfinite(normalize_image(image)).all()
