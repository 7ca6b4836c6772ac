"""Export of the model as a numbered SavedModel version for TF Serving."""

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tfflow.export.signatures import ServingModule
from tfflow.io import files, images
from tfflow.io.paths import Location, translate_tensorflow_errors
from tfflow.models.base import FlowModel

FORMAT_VERSION = 2  # of the metadata file
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
METADATA_FILE = "assets.extra/tfflow.json"
_WARMUP_IMAGE_SHAPE = (64, 96, 3)


def _write_warmup_requests(path: Location) -> None:
    """Writes one small request per signature. The server runs them at load time, which optimizes the graphs."""
    image1 = np.random.default_rng(0).integers(0, 256, _WARMUP_IMAGE_SHAPE, np.uint8)
    image2 = np.roll(image1, shift=3, axis=1)
    file_inputs = {"first_bytes": [images.encode_image(image1)], "second_bytes": [images.encode_image(image2)]}
    inputs_by_signature: dict[str, dict[str, Any]] = {
        "serving_default": file_inputs,
        "picture": file_inputs,
        "tensors": {"first": image1[None], "second": image2[None]},
        "describe": {"image": image1[None]},
    }
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature_name, inputs in inputs_by_signature.items():
            log = prediction_log_pb2.PredictionLog()
            log.predict_log.request.model_spec.signature_name = signature_name
            for name, value in inputs.items():
                log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
            writer.write(log.SerializeToString())


def _find_next_version(base_directory: Location) -> int:
    versions = [int(name) for name in files.list_directory(base_directory) if name.isascii() and name.isdigit()]
    return max(versions, default=0) + 1


def export_saved_model(base_directory: Location, model: FlowModel, provenance: dict[str, str]) -> Location:
    """Writes the next version of a SavedModel, such that a polling server never loads a partial one.

    Args:
        base_directory: The parent of the numbered version directories.
        model: The flow model.
        provenance: Entries for the metadata file, which also gets the model's architecture and config.

    Returns:
        The directory of the new version.
    """
    metadata = provenance | {"architecture": model.architecture, "settings": model.get_config()}
    with files.lock_directory(base_directory):
        version_directory = base_directory / str(_find_next_version(base_directory))
        with files.create_directory_atomically(version_directory) as directory, translate_tensorflow_errors():
            files.write_document(directory / METADATA_FILE, metadata, version=FORMAT_VERSION)
            _write_warmup_requests(directory / WARMUP_FILE)
            module = ServingModule(model)
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(module, str(directory), module.get_signatures(), options)  # saved_model.pb comes last
    return version_directory
