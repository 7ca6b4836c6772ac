"""Which steps of an update are traced as functions, and which of those XLA or Grappler optimizes."""

from tfflow.models.pyramid import motion_features, update_block, variational
from tfflow.models.pyramid.decoder import FlowDecoder
from tfflow.models.pyramid.feature_encoder import FeaturePyramid
from tfflow.runtime.devices import has_gpu
from tfflow.runtime.execution import ExecutionMode


class TracedFunctions:
    """The steps of an update, wrapped for an execution mode. Each attribute has the name of the function that it wraps.

    Updates with equal configs and shapes share one trace of each step. The wrappers take positional arguments only.
    """

    def __init__(self, feature_pyramid: FeaturePyramid, decoder: FlowDecoder, mode: ExecutionMode) -> None:
        trace = mode.trace_function

        # Networks. Grappler fuses each convolution with its bias and activation.
        self.encode_level = trace(feature_pyramid.encode_level, use_grappler=True)
        self.predict_update = trace(decoder.predict_update, use_grappler=True)
        self.project_hidden_state = trace(decoder.project_hidden_state)

        # Functions without weights.
        self.warp_backward = trace(motion_features.warp_backward, allow_xla=True)
        self.warp_features = trace(motion_features.warp_features, allow_xla=True)
        self.summarize_cost_volume = trace(motion_features.summarize_cost_volume, allow_xla=True)
        self.apply_update = trace(update_block.apply_update, allow_xla=True)
        self.upsample_flow = trace(update_block.upsample_flow, allow_xla=True)
        self.minimize_energy = trace(variational.minimize_energy, allow_xla=True)

        # On a CPU, XLA would slow these two down, and compilation would take a third longer.
        uses_gpu = has_gpu()
        self.compute_motion_features = trace(motion_features.compute_motion_features, allow_xla=uses_gpu)
        self.linearize_energy = trace(variational.linearize_energy, allow_xla=uses_gpu)
