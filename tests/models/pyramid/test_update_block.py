import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tfflow.models.layers import ConvFactory
from tfflow.models.pyramid.channel_layout import concat_named_channels
from tfflow.models.pyramid.config import DEFAULT_DECODER_CONFIG
from tfflow.models.pyramid.update_block import UpdateBlock


def _build_stride_8_block(**changes):
    level = dataclasses.replace(DEFAULT_DECODER_CONFIG.levels[1], unet_widths=(6,), **changes)
    return UpdateBlock(level, ConvFactory(seed=0), input_channels=3, prediction_layout={}, coarser_width=None)


def test_update_block_passes_a_gradient_through_negative_activations():
    conv = _build_stride_8_block().network.get_layer("update8_unet_encoder0")
    conv.bias.assign(conv.bias - 1e3)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(conv(tf.ones([1, 2, 2, 6])))
    np.testing.assert_array_less(0, tape.gradient(total, conv.bias))


def test_context_unet_adds_a_branch_to_the_context_encoder():
    shallow = _build_stride_8_block().context_encoder
    deep = _build_stride_8_block(context_widths=(8, 12), context_depth=2).context_encoder
    assert deep.get_layer("update8_context_unet_stem0").filters == 4
    assert deep.get_layer("update8_context_unet_bottleneck1").filters == 12

    image = np.random.default_rng(0).standard_normal((1, 16, 24, 3), np.float32)
    assert np.abs(deep(image) - shallow(image)).mean() > 0.01
    output_kernel = deep.get_layer("update8_context_unet_output").kernel
    output_kernel.assign(np.zeros(output_kernel.shape))
    np.testing.assert_array_equal(deep(image), shallow(image))


def test_concat_named_channels_follows_the_order_of_the_layout():
    groups = {"scalar": tf.zeros([1, 1, 1]), "vector": tf.ones([2, 1, 1, 1])}
    channels = concat_named_channels(groups, {"vector": 2, "scalar": 1})
    np.testing.assert_array_equal(channels[:, 0, 0, 0], [1, 1, 0])


def test_concat_named_channels_rejects_a_wrong_channel_count():
    with pytest.raises(ValueError, match="expected the channel groups"):
        concat_named_channels({"vector": tf.ones([2, 1, 1, 1])}, {"vector": 3})
