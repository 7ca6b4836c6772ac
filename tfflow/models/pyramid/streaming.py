"""The step of a frame stream as a pure function of one frame and a state, for graphs of one static frame size.

It runs the methods that `Estimator.stream` runs, so it gives the same flow. A preset with warm starts differs only
after a scene cut or on a repeating pattern, which `stream` detects outside the graph.
"""

from typing import NamedTuple

import tensorflow as tf

from tfflow.models.base import FlowOutput
from tfflow.models.config import COLD_START_INTERVAL
from tfflow.models.pyramid import warm_start
from tfflow.models.pyramid.feature_encoder import EncodedImage
from tfflow.models.pyramid.model import PyramidFlowModel

StreamState = dict[str, tf.Tensor]  # Float32 tensors of static shapes. All are zero before the first frame.

# "position" [1] is 0 before the first frame, and then 1 + the index of the next pair, modulo the cold start interval.
_POSITION = "position"
_PREDICTED_FLOW = "predicted_flow"  # Only with a preset that has warm starts.


class StreamStep(NamedTuple):
    """The outputs for the pair that ends at a frame, which are zero for the first frame, and the next state."""

    output: FlowOutput
    state: StreamState


def _store_encoding(encoded: EncodedImage) -> StreamState:
    state = {"image": encoded.image}
    for index, inputs in enumerate(encoded.stages):
        state[f"stage{index}_image"] = inputs.image
        state[f"stage{index}_features"] = inputs.features
    return state


def _restore_encoding(state: StreamState, current: EncodedImage) -> EncodedImage:
    """Rebuilds the previous frame's encoding. What depends only on the frame size is that of the `current` frame."""
    stages = tuple(
        inputs._replace(image=state[f"stage{index}_image"], features=state[f"stage{index}_features"])
        for index, inputs in enumerate(current.stages)
    )
    return current._replace(image=state["image"], stages=stages)


def make_initial_state(model: PyramidFlowModel, *, height: int, width: int) -> StreamState:
    """Makes the state before the first frame of `height` x `width` px. Call it eagerly."""
    state = _store_encoding(model.encode_image(tf.zeros([1, height, width, 3])))
    state[_POSITION] = tf.zeros([1])
    if model.preset.uses_warm_start:
        state[_PREDICTED_FLOW] = warm_start.predict_initial_flow(tf.zeros([1, height, width, 2]))
    return {name: tf.zeros_like(tensor) for name, tensor in state.items()}


def advance_stream(model: PyramidFlowModel, image: tf.Tensor, state: StreamState) -> StreamStep:
    """Encodes one frame, and estimates the flow from the previous frame to it.

    Args:
        model: The flow model. With a preset that has warm starts, the graph selects its schedule by `tf.cond`.
        image: RGB [1, H, W, 3], of any dtype and value range.
        state: The result of `make_initial_state`, or the state of the previous step.

    Returns:
        The outputs and the next state.
    """
    encoded2 = model.encode_image(image)
    encoded1 = _restore_encoding(state, encoded2)
    position = state[_POSITION]
    next_state = _store_encoding(encoded2)
    next_state[_POSITION] = tf.where(position < COLD_START_INTERVAL, position + 1, 1.0)

    if model.preset.uses_warm_start:
        output = model.estimate_with_predicted_flow(
            encoded1,
            encoded2,
            lambda: model.match_features(encoded1, encoded2),
            state[_PREDICTED_FLOW],
            has_prediction=position[0] > 1,
        )
        next_state[_PREDICTED_FLOW] = warm_start.predict_initial_flow(output.flow)
    else:
        output = model.estimate_flow(encoded1, encoded2, model.match_features(encoded1, encoded2))

    has_pair = position > 0
    weight = tf.cast(has_pair, tf.float32)
    output = FlowOutput(weight * output.flow, weight * output.confidence, has_pair & output.occlusion)
    return StreamStep(output, next_state)
