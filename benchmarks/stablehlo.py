"""Writes the complete model of each preset as StableHLO, with an image pair and the flow that the CPU computes for it.

python -m benchmarks.stablehlo --output=DIRECTORY [--model=DIRECTORY] [--sizes=1242x375,1920x1080,3840x2160]

benchmarks/through_jax.py then verifies and times these files on a machine that has only JAX.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from absl import app, flags

import tfflow
from benchmarks import harness
from data_prep.synthetic.generator import generate_scene
from data_prep.synthetic.scene_types import SceneMode
from tfflow.datasets.pair import FlowPair
from tfflow.models.base import FlowModel
from tfflow.models.pyramid.config import PRESETS

_OUTPUT = flags.DEFINE_string("output", "stablehlo", "The output directory.")
_SIZES = flags.DEFINE_list("sizes", "1242x375,1920x1080,3840x2160", "Image sizes as WIDTHxHEIGHT.")
_PRESETS = flags.DEFINE_list("presets", ",".join(PRESETS), "The presets to write.")
_MODEL = flags.DEFINE_string("model", None, harness.MODEL_HELP)
_SCENE_INDEX = 4  # a street scene
_FLOW_STRIDE = 5  # px between the stored vectors; odd, so that they cover every offset within a feature-map pixel


def _write_program(path: Path, model: FlowModel, pair: FlowPair) -> None:
    """Writes an .npz file of the program, its arguments in order (two uint8 images, then weights) and its flow."""

    def estimate_flow(image1: tf.Tensor, image2: tf.Tensor) -> tf.Tensor:
        return model([image1[None], image2[None]])["flow"][0]

    images = (tf.constant(pair.image1), tf.constant(pair.image2))
    compiled_function = tf.function(estimate_flow, jit_compile=True, autograph=False)
    program_text = compiled_function.experimental_get_compiler_ir(*images)(stage="stablehlo")
    variables_by_handle = {id(variable.value.handle): variable for variable in model.weights}
    captured_handles = compiled_function.get_concrete_function(*images).captured_inputs
    weights = [variables_by_handle[id(handle)].numpy() for handle in captured_handles]
    np.savez_compressed(
        path,
        pair.image1,
        pair.image2,
        *weights,
        program=np.frombuffer(program_text.encode(), np.uint8),
        flow=estimate_flow(*images).numpy()[::_FLOW_STRIDE, ::_FLOW_STRIDE],
        sampled=_FLOW_STRIDE,
    )


def main(_: list[str]) -> None:
    """Writes a file for each preset and size."""
    output_directory = Path(_OUTPUT.value)
    output_directory.mkdir(parents=True, exist_ok=True)
    for preset in _PRESETS.value:
        model = tfflow.load_model(_MODEL.value, preset)
        for size in _SIZES.value:
            pair = generate_scene(harness.SCENE_SEED, _SCENE_INDEX, harness.parse_size(size), mode=SceneMode.VARIED)
            path = output_directory / f"{preset}_{size}.npz"
            _write_program(path, model, pair)
            print("wrote", path, flush=True)


if __name__ == "__main__":
    app.run(main)
