"""The Keras layers. Importing this also lets `keras.saving.load_model` open files that hold them or the flow model."""

from tfflow.inference.tensor_api import Correlation, Splat, Warp
from tfflow.models.base import FlowModel
from tfflow.models.registry import register_keras_classes

__all__ = ["Correlation", "FlowModel", "Splat", "Warp"]

register_keras_classes()
