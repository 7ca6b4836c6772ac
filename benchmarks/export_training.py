"""Writes the training step of `tfflow train`, optimizer included, as StableHLO for a machine that has only JAX.

python -m benchmarks.export_training --output=DIRECTORY [--init=] [--spec=] [--reference] [FLAGS OF tfflow train]

DIRECTORY receives the programs, the initial state, the scene generator, and benchmarks/train_through_jax.py.
"""

import ast
import inspect
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

from data_prep.training_scenes import generate_training_scene, to_arrays
from tfflow.cli import options
from tfflow.datasets.records import EncodedPng, Record
from tfflow.io.files import read_json
from tfflow.io.video.writer import pad_to_even_size
from tfflow.models import registry
from tfflow.models.weight_files import DESCRIPTORS_FILE, PRETRAINED_DIRECTORY, get_named_variables
from tfflow.training.augmentation import make_sample
from tfflow.training.config import TrainConfig
from tfflow.training.distribution import start_replicas
from tfflow.training.loop import compile_with_xla
from tfflow.training.run import build_trainer
from tfflow.training.samples import Batch, TrainingSample, make_sample_seed
from tfflow.training.spec import parse_spec

_OUTPUT = flags.DEFINE_string("output", "training_step", "The output directory.")
_INIT = flags.DEFINE_string("init", None, "The initial weights, as for `tfflow train`.")
_SPEC = flags.DEFINE_string("spec", None, "A JSON file with the architecture, as for `tfflow train`.")
_REFERENCE = flags.DEFINE_bool("reference", False, "Also store TensorFlow's results, for the runner's --check.")
options.define_config_flags(flags.FLAGS, TrainConfig)

_REFERENCE_STEP_COUNT = 2  # the warm-up gives the first step a learning rate of 0
_REPOSITORY = Path(__file__).parents[1]
_FLOAT32_PRODUCT = re.compile(r"^.*stablehlo\.(dot_general|dot|convolution)\b.*xf32>( loc\(\S*\))?$", re.MULTILINE)


class _DecodedImage(EncodedPng):
    """An image whose `content` is already uint8 [H, W, 3]."""

    def read_extent(self) -> tf.Tensor:
        height, width, _ = self.content.shape
        return tf.constant([width, height], tf.float32)

    def decode_image(self, crop_fn: Callable[[tf.Tensor], tf.Tensor] = tf.identity) -> tf.Tensor:
        return tf.cast(crop_fn(self.content), tf.float32) / tf.uint8.max


def _augment_scenes(config: TrainConfig, step: tf.Tensor, scenes: list[tf.Tensor], *, simulate_padding: bool) -> Batch:
    """Makes the batch of `step`, an int32 scalar, from the stacked results of `to_arrays`."""

    def augment_scene(arguments: list[tf.Tensor]) -> TrainingSample:
        sample_index, image1, image2, *annotations = arguments
        record = Record[EncodedPng]("", _DecodedImage(image1), _DecodedImage(image2), *annotations)
        sample_seed = make_sample_seed(config.seed, sample_index)
        return make_sample(record, sample_seed, config, augment=True, simulate_padding=simulate_padding)

    sample_indices = tf.cast(step, tf.int64) * config.pairs_per_step + tf.range(config.pairs_per_step, dtype=tf.int64)
    with tf.init_scope():
        blank_arguments = [tf.zeros(tensor.shape[1:], tensor.dtype) for tensor in (sample_indices, *scenes)]
        sample_spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, augment_scene(blank_arguments))
    samples = tf.map_fn(augment_scene, [sample_indices, *scenes], fn_output_signature=sample_spec)

    def make_bucket(slots: slice) -> TrainingSample:
        bucket: TrainingSample = tf.nest.map_structure(lambda tensor: tensor[slots], samples)
        return bucket

    unzoomed_count = config.pairs_per_step - config.zoomed_pair_count
    zoomed_buckets = (make_bucket(slice(unzoomed_count, None)),) if config.zoomed_pair_count else ()
    return Batch((make_bucket(slice(unzoomed_count)),), zoomed_buckets)


def _write_program(path: Path, compiled_function: Any, *arguments: object) -> None:
    """Writes StableHLO without TF32 in its float32 products, which carry flow vectors and faint texture."""
    text = compiled_function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    path.write_text(_FLOAT32_PRODUCT.sub(lambda line: line[0].replace("DEFAULT", "HIGHEST"), text))


def _copy_sources(output_directory: Path) -> None:
    """Copies the runner, and both packages in the syntax of Python 3.12. The runner imports only a few modules."""
    shutil.copy(_REPOSITORY / "benchmarks/train_through_jax.py", output_directory)
    for path in (*_REPOSITORY.glob("data_prep/**/*.py"), *_REPOSITORY.glob("tfflow/**/*.py")):
        module = ast.parse(path.read_text())
        statements = module.body[1:] if ast.get_docstring(module) else module.body
        output_path = output_directory / path.relative_to(_REPOSITORY)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_text("\n".join(["from __future__ import annotations", *map(ast.unparse, statements)]))
    # The generator needs only this function of the video writer, whose module imports several image libraries.
    writer_source = f"import numpy as np\n{inspect.getsource(pad_to_even_size)}"
    (output_directory / "tfflow/io/video/writer.py").write_text(writer_source)


def main(_: list[str]) -> None:
    """Writes the directory."""
    config = TrainConfig.from_overrides(options.get_overrides(flags.FLAGS, TrainConfig), has_init=bool(_INIT.value))
    output_directory = Path(_OUTPUT.value)
    if config.use_rotations:
        raise app.UsageError("--turns changes the crop size, so it cannot be exported; pass --noturns")
    if output_directory.exists():
        raise app.UsageError(f"--output={output_directory}: exists")
    source = None
    if _INIT.value:
        source = PRETRAINED_DIRECTORY if _INIT.value == "shipped" else Path(_INIT.value)
    spec = parse_spec(read_json(_SPEC.value), config, has_init=bool(source)) if _SPEC.value else None
    trainer, networks = build_trainer(config, start_replicas("off"), source=source, spec=spec)
    output_directory.mkdir(parents=True)
    variables = trainer.get_checkpoint_variables()
    for file_name, network in networks.items():
        registry.save_network(output_directory / file_name, network)
        variables |= get_named_variables(network)
    np.savez(output_directory / "state.npz", **{name: variable.numpy() for name, variable in variables.items()})

    pads_images = registry.ARCHITECTURES[networks[DESCRIPTORS_FILE].architecture].pads_images

    def augment_scenes(step: tf.Tensor, scenes: list[tf.Tensor]) -> Batch:
        return _augment_scenes(config, step, scenes, simulate_padding=config.trains_decoder and pads_images)

    scene_arrays = [
        to_arrays(
            *generate_training_scene(config.seed, index, config.max_crop_size, config.anchor_count),
            triplet_count=config.anchor_count,
        )
        for index in range(config.pairs_per_step)
    ]
    augment_arguments = (tf.constant(0), [tf.constant(np.stack(arrays)) for arrays in zip(*scene_arrays, strict=True)])
    augment_function = tf.function(augment_scenes, jit_compile=True, autograph=False)
    _write_program(output_directory / "augment.mlir", augment_function, *augment_arguments)
    batch = tf.function(augment_scenes, autograph=False)(*augment_arguments)

    def run_step(step_batch: Batch) -> Any:
        metrics = trainer.train_step(step_batch)
        return metrics, [tf.convert_to_tensor(variable) for variable in variables.values()]

    step_function = compile_with_xla(run_step)
    _write_program(output_directory / "step.mlir", step_function, batch)
    concrete_step = step_function.get_concrete_function(batch)
    names_by_handle = {id(variable.value.handle): name for name, variable in variables.items()}
    description = {
        "flags": config.to_flags(),
        "size": config.max_crop_size,
        "weight_files": list(networks),
        "arguments": [names_by_handle[id(handle)] for handle in concrete_step.captured_inputs],
        "metrics": sorted(concrete_step.structured_outputs[0]),
        "results": list(variables),
    }
    (output_directory / "step.json").write_text(json.dumps(description))
    _copy_sources(output_directory)

    if _REFERENCE.value:
        train_step = tf.function(trainer.train_step, autograph=False)
        losses = [train_step(batch)["loss"] for _ in range(_REFERENCE_STEP_COUNT)]
        weights = {name: variable.numpy() for name, variable in get_named_variables(trainer.network).items()}
        np.savez(output_directory / "reference_batch.npz", *tf.nest.flatten(batch))
        np.savez(output_directory / "reference_results.npz", losses=losses, **weights)
    print("wrote", output_directory)


if __name__ == "__main__":
    app.run(main)
