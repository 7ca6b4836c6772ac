import numpy as np
import pytest

from tfflow.models import sizes


@pytest.mark.parametrize("stride", [16, 8])
def test_working_size_of_a_large_image_is_near_max_pixels(stride):
    max_pixels = sizes.MAX_PIXELS_BY_STRIDE[stride]
    size = sizes.compute_working_size((4320, 7680), scale=1.0, max_pixels=max_pixels)
    assert 0.9 * max_pixels < np.prod(size) < 1.1 * max_pixels


@pytest.mark.parametrize("stride", [16, 8])
def test_working_size_of_a_thin_image_is_bounded(stride):
    max_pixels = sizes.MAX_PIXELS_BY_STRIDE[stride]
    for short_side in (1, 8, 33, 65, 97, 200, 610):
        for size in ((short_side, 65535), (65535, short_side)):
            assert np.prod(sizes.compute_working_size(size, scale=1.2, max_pixels=max_pixels)) < 1.6 * max_pixels
