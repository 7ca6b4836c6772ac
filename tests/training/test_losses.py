import math

import pytest
import tensorflow as tf

from tfflow.training import losses

MARGIN = 4


def compute_two_class_cross_entropy(squared_distance_difference):
    return math.log1p(math.exp(squared_distance_difference / (losses.SOFTMAX_TEMPERATURE * MARGIN**2)))


EXPECTED_LOSSES = {  # D+ = 1 and 3, D- = 2 and 6, so the standard deviations are 1 and 2
    "drlim": (1 / 2 + 9 / 2 + 2**2 / 2 + 0) / 4,
    "cent": (1 / 2 + 9 / 2 + (16 - 4) / 2 + 0) / 4,
    "cent_sd": 0.8 * (1 + 9 + (16 - 4) + 0) / 4 + 0.2 * 3,
    "hinge": (3 + 1) / 2,
    "hinge_sd": 0.8 * (3 + 1) / 2 + 0.2 * 3,
    "softmax": (compute_two_class_cross_entropy(1 - 4) + compute_two_class_cross_entropy(9 - 36)) / 2,
}


@pytest.mark.parametrize("name", list(losses.LOSSES))
def test_loss_matches_formula_and_ignores_zero_weight_anchor(name):
    squared_positive = tf.constant([1.0, 9, 50])
    squared_negatives = tf.constant([[4.0], [36], [0]])
    loss = losses.LOSSES[name]
    anchor_losses = loss.compute_anchor_losses(squared_positive, squared_negatives, MARGIN)
    batch_loss = loss.reduce_batch(
        anchor_losses, squared_positive, squared_negatives, weights=tf.constant([1.0, 1, 0]), sd_lambda=0.8
    )
    assert float(batch_loss) == pytest.approx(EXPECTED_LOSSES[name], abs=1e-6)


def test_softmax_loss_includes_every_negative():
    squared_negatives = tf.constant([[0.5, 0.5 + losses.SOFTMAX_TEMPERATURE * math.log(2)]])
    anchor_losses = losses.compute_softmax_loss(tf.constant([0.5]), squared_negatives, margin=1)
    assert anchor_losses.numpy() == pytest.approx([math.log(2.5)], rel=1e-5)
