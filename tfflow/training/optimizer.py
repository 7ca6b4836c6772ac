"""The optimizers: the paper's AdaDelta, or Muon for convolution kernels with Adam for the other weights."""

import keras
import tensorflow as tf

from tfflow.runtime.private_api import get_adam_momentum
from tfflow.training.config import TrainConfig

_WARMUP_FRACTION = 0.03
_FINAL_LEARNING_RATE_FRACTION = 0.01
_WEIGHT_DECAY = 0.2  # Muon's updates have a fixed norm, so the weights would grow without it
_MOMENTUM = 0.95
_UPDATE_RMS = 0.25  # in units of the learning rate; close to Adam's, so that one learning rate serves both
_KERNEL_RANK = 4
# From Jordan et al. 2024: the quintic that drives singular values toward 1 in a few iterations.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATION_COUNT = 4
_NORM_EPSILON = 1e-12


@tf.function(autograph=False)  # kernels of one shape share a trace
def orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Orthogonalizes a matrix approximately, by Newton-Schulz iteration.

    Args:
        matrix: float32 [rows, columns], with a static shape.

    Returns:
        float32 [rows, columns], with the same singular vectors. Its larger singular values are all near 1.
    """
    row_count, column_count = matrix.shape
    if row_count < column_count:
        return tf.transpose(orthogonalize_matrix(tf.transpose(matrix)))
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    scaled_identity = linear * tf.eye(column_count)
    matrix /= tf.norm(matrix) + _NORM_EPSILON
    for _ in range(_NEWTON_SCHULZ_ITERATION_COUNT):
        gram = tf.matmul(matrix, matrix, transpose_a=True)
        matrix = tf.matmul(matrix, scaled_identity + cubic * gram + quintic * tf.matmul(gram, gram))
    return matrix


class KernelMuon(keras.optimizers.Adam):
    """Muon for convolution kernels, which Keras's own Muon leaves to Adam, and Adam for all other variables."""

    def update_step(self, gradient: tf.Tensor, variable: keras.Variable, learning_rate: tf.Tensor) -> None:
        # Keras's own weight decay would evaluate the learning rate schedule again for each variable.
        self.assign_sub(variable, variable * (_WEIGHT_DECAY * learning_rate))
        if len(variable.shape) != _KERNEL_RANK:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = get_adam_momentum(self, variable)
        new_momentum = _MOMENTUM * momentum + gradient
        self.assign(momentum, new_momentum)
        nesterov_gradient = gradient + _MOMENTUM * new_momentum
        direction = orthogonalize_matrix(tf.reshape(nesterov_gradient, [-1, variable.shape[-1]]))
        step_size = learning_rate * _UPDATE_RMS * max(direction.shape) ** 0.5
        self.assign_sub(variable, step_size * tf.reshape(direction, variable.shape))


def build_optimizer(config: TrainConfig) -> keras.Optimizer:
    """Builds AdaDelta with a constant learning rate, or Muon with a linear warm-up and a cosine decay."""
    if config.optimizer == "adadelta":
        return keras.optimizers.Adadelta(config.learning_rate, rho=0.95, epsilon=1e-6)
    warmup_steps = int(config.step_count * _WARMUP_FRACTION) + 1
    schedule = keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=0.0,
        decay_steps=max(config.step_count - warmup_steps, 1),
        alpha=_FINAL_LEARNING_RATE_FRACTION,
        warmup_target=config.learning_rate,
        warmup_steps=warmup_steps,
    )
    return KernelMuon(schedule, beta_2=0.99)
