"""Named groups of channels. A layout gives the order and the sizes of the inputs or the outputs of an update block."""

import tensorflow as tf

from tfflow.ops import channels_first

ChannelLayout = dict[str, int]  # The channel count of each group, in the order of the channels.
NamedChannels = dict[str, tf.Tensor]  # Each group as float32 [..., B, h, w].


def count_channels(layout: ChannelLayout) -> int:
    """Counts the channels of all groups of `layout`."""
    return sum(layout.values())


def concat_named_channels(groups: NamedChannels, layout: ChannelLayout) -> tf.Tensor:
    """Concatenates `groups` [..., B, h, w] to [C, B, h, w], in the order of `layout`."""
    actual_layout = {name: group.shape[:-3].num_elements() for name, group in groups.items()}
    if actual_layout != layout:
        raise ValueError(f"expected the channel groups {layout}, got {actual_layout}")
    return channels_first.concat_channels([groups[name] for name in layout])


def split_named_channels(tensor: tf.Tensor, layout: ChannelLayout, *, axis: int = 0) -> NamedChannels:
    """Splits `tensor` along its channel `axis` into the groups of `layout`. Each group keeps that axis."""
    groups = tf.split(tensor, list(layout.values()), axis=axis)
    return dict(zip(layout, groups, strict=True))
