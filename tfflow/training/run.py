"""Starts or resumes a training run: builds its networks, datasets and callbacks, and runs the loop."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tfflow.core.errors import InputError
from tfflow.datasets.manifest import find_shards, read_manifest
from tfflow.datasets.records import report_corrupt_shards
from tfflow.io import files
from tfflow.io.paths import Location, PathLike, to_location, to_tensorflow_location
from tfflow.models import registry
from tfflow.models.base import FlowModel
from tfflow.models.pyramid.config import DEFAULT_PRESET
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE, PRETRAINED_DIRECTORY, hash_files
from tfflow.runtime.execution import ExecutionMode
from tfflow.training import input_pipeline, loop, summaries
from tfflow.training.checkpoints import (
    BestWeightsCallback,
    CheckpointCallback,
    DivergenceCallback,
    DivergenceError,
    Networks,
    ValidationReport,
    read_report,
    restore_checkpoint,
)
from tfflow.training.config import ExecutionConfig, TrainConfig
from tfflow.training.distribution import Replicas, start_replicas
from tfflow.training.growth import grow_network
from tfflow.training.scenes import SceneFunction, SceneSource, open_scene_source
from tfflow.training.spec import DECODER, FEATURE_PYRAMID, NetworkSpec, parse_spec
from tfflow.training.trainers import DecoderTrainer, DescriptorTrainer, JointTrainer, Trainer
from tfflow.training.validation import FlowValidator, MetricValues
from tfflow.training.work_directory import (
    BEST_DIRECTORY,
    CHECKPOINT_FILE,
    LOG_DIRECTORY,
    RunMetadata,
    resolve_run_metadata,
    write_run_metadata,
    write_training_pairs,
)

_PRETRAINED_INIT = "shipped"  # the value of --init that selects the pretrained weights
_FILES_BY_COMPONENT = {FEATURE_PYRAMID: DESCRIPTORS_FILE, DECODER: DECODER_FILE}
_WORKER_FAILURE_ERRORS = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


@contextlib.contextmanager
def use_precision(*, mixed: bool) -> Iterator[None]:
    """Sets the dtype policy of the networks that are built in this context: bfloat16 compute if `mixed`, else float32.

    The weights are float32 in both cases. bfloat16 has the range of float32, so no loss scaling is needed.
    """
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16" if mixed else "float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def _grow_networks(networks: Networks, spec: NetworkSpec, *, seed: int) -> Networks:
    """Replaces each of the trained `networks` that `spec` describes by a larger one with the same outputs."""
    if networks[DESCRIPTORS_FILE].architecture != spec.architecture:
        raise InputError(f"--spec: the {networks[DESCRIPTORS_FILE].architecture} network of --init cannot grow")
    constructors = {FEATURE_PYRAMID: registry.build_descriptor_network, DECODER: registry.build_decoder}
    grown_networks = dict(networks)
    for component, network_config in spec.configs.items():
        network = constructors[component](spec.architecture, network_config, seed=seed)
        grow_network(networks[_FILES_BY_COMPONENT[component]], network, component=component)
        grown_networks[_FILES_BY_COMPONENT[component]] = network
    grown_networks[DESCRIPTORS_FILE].decoder_revision = networks[DESCRIPTORS_FILE].decoder_revision
    return grown_networks


def _build_networks(config: TrainConfig, source: Location | None, spec: NetworkSpec | None) -> Networks:
    """Loads the networks that `source` holds, and initializes the others that the stage trains."""
    if source and spec and config.stage != "refiner":
        return _grow_networks(_build_networks(config, source, spec=None), spec, seed=config.seed)
    if config.stage == "refiner" and not source:
        raise InputError(f"--stage=refiner needs descriptors: give --init=WORKDIR or --init={_PRETRAINED_INIT}")
    network_configs = spec.configs if spec else {}
    if source:
        descriptor_network = registry.load_descriptor_network(source)
        network_name = registry.ARCHITECTURES[descriptor_network.architecture].network_name
        if network_name != config.network:
            raise InputError(f"{source}: holds a {network_name} network, and --network is {config.network}")
    else:
        architecture = spec.architecture if spec else registry.NETWORKS[config.network].name
        descriptor_network = registry.build_descriptor_network(
            architecture, network_configs.get(FEATURE_PYRAMID), seed=config.seed
        )
    networks: Networks = {DESCRIPTORS_FILE: descriptor_network}
    if source and DECODER not in network_configs and (config.stage == "joint" or registry.has_own_decoder(source)):
        networks[DECODER_FILE] = registry.load_decoder(source)
    elif config.trains_decoder:
        networks[DECODER_FILE] = registry.build_decoder(
            descriptor_network.architecture, network_configs.get(DECODER), seed=config.seed
        )
    return networks


def build_trainer(
    config: TrainConfig, replicas: Replicas, *, source: Location | None = None, spec: NetworkSpec | None = None
) -> tuple[Trainer, Networks]:
    """Builds the trainer of `config.stage` and its networks.

    Args:
        config: The run's options.
        replicas: The devices that hold the variables.
        source: The work directory or .keras file to load the initial weights from.
        spec: The architecture of the networks that are trained from scratch or grown. None selects the defaults.

    Returns:
        The trainer, and the networks that the work directory stores, including frozen ones.
    """
    with replicas.strategy.scope():
        with use_precision(mixed=config.mixed_precision):
            networks = _build_networks(config, source, spec)
        if not config.trains_decoder:
            return DescriptorTrainer(networks[DESCRIPTORS_FILE], config), networks
        model = registry.assemble_flow_model(
            networks[DESCRIPTORS_FILE], networks[DECODER_FILE], preset=None, mode=ExecutionMode.EAGER
        )
        trainer_class = JointTrainer if config.stage == "joint" else DecoderTrainer
        return trainer_class(model, config), networks


def build_flow_model(networks: Networks) -> FlowModel | None:
    """Builds the model that `--model` would load for `networks`, on the same variables.

    Returns:
        None for descriptors that run only with the paper's pipeline: a patch network, whose flow takes minutes per
        pair, or a pyramid that lacks a stride of the decoder.
    """
    descriptor_network = networks[DESCRIPTORS_FILE]
    if not registry.ARCHITECTURES[descriptor_network.architecture].is_dense:
        return None
    decoder = networks.get(DECODER_FILE) or registry.load_pretrained_decoder(descriptor_network)
    if not set(decoder.strides) <= set(descriptor_network.strides):
        return None
    return registry.assemble_flow_model(descriptor_network, decoder, preset=DEFAULT_PRESET, mode=ExecutionMode.GRAPH)


def _identify_decoder(networks: Networks) -> str:
    """Returns "own" if `networks` include a decoder, and otherwise the fingerprint of the pretrained decoder."""
    if DECODER_FILE in networks:
        return "own"
    return f"{_PRETRAINED_INIT}:{hash_files(registry.find_pretrained_decoder(networks[DESCRIPTORS_FILE]))}"


def _check_displacement_range(records_directories: list[str], config: TrainConfig) -> None:
    """Rejects a displacement range that contains none of the records' anchors."""
    manifests = map(read_manifest, records_directories)
    if not any(
        manifest.has_displacements_between(config.min_displacement, config.max_displacement) for manifest in manifests
    ):
        raise InputError(
            f"{','.join(records_directories)}: holds no motion from --min_displacement={config.min_displacement:g} to"
            f" --max_displacement={config.max_displacement:g}"
        )


def _build_validation_fn(
    trainer: Trainer, dataset: tf.data.Dataset, flow_validator: FlowValidator | None
) -> Callable[[], MetricValues]:
    compute_validation_losses = loop.build_loss_validator(trainer, dataset)

    def compute_validation_metrics() -> MetricValues:
        metrics = compute_validation_losses()
        if flow_validator and math.isfinite(metrics["val_loss"]):
            metrics |= flow_validator.compute_metrics()
        return metrics

    return compute_validation_metrics


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainingRun:
    """A run whose arguments are compatible with its work directory. The chief process holds the directory's lock."""

    records_directories: list[str]
    scenes: SceneSource | None
    work_directory: Location
    metadata: RunMetadata
    config: TrainConfig
    execution: ExecutionConfig
    spec: NetworkSpec | None
    replicas: Replicas
    validate_flow: bool

    @property
    def init_source(self) -> Location | None:
        """The location of the weights that `--init` names."""
        init = self.metadata["init"]
        if init is None:
            return None
        return PRETRAINED_DIRECTORY if init == _PRETRAINED_INIT else to_location(init)

    def train_networks(self) -> None:
        """Runs the epochs that are not completed yet."""
        config = self.config
        training_shards = []
        for directory in self.records_directories:
            training_shards += find_shards(directory, "train")
        validation_shards = [find_shards(directory, "validation") for directory in self.records_directories]
        validation_dataset = input_pipeline.make_validation_dataset(validation_shards, config, scenes=self.scenes)
        if self.scenes is None:
            _check_displacement_range(self.records_directories, config)

        trainer, networks = self._restore_or_build_trainer()
        completed_steps = trainer.get_completed_steps()
        if not self.replicas.is_equal_in_all_processes(completed_steps):
            raise InputError(
                f"{self.work_directory}: the workers see different checkpoints; it must be a directory that all share"
            )
        if completed_steps == config.step_count:
            return

        flow_model = build_flow_model(networks) if self.validate_flow and self.replicas.is_chief else None
        flow_validator = None if flow_model is None else FlowValidator(validation_dataset, flow_model)
        validate_fn = _build_validation_fn(trainer, validation_dataset, flow_validator)
        callbacks = [DivergenceCallback(), *trainer.get_callbacks()]
        if self.replicas.is_chief:
            self._write_metadata(networks, is_new_run=completed_steps == 0)
            tensorboard = self._make_tensorboard_callback(trainer, validation_dataset, flow_validator)
            method = f"flow with refiner {self.metadata['refiner']}" if flow_validator else "loss"
            best_weights = BestWeightsCallback(self.work_directory, networks, validate_fn=validate_fn, method=method)
            self._set_baseline(best_weights, tensorboard, completed_steps=completed_steps)
            callbacks += [
                tensorboard,
                best_weights,
                CheckpointCallback(self.work_directory, networks),
                summaries.ProgressCallback(config, completed_steps=completed_steps),  # prints an epoch once it is saved
            ]

        architecture = registry.ARCHITECTURES[networks[DESCRIPTORS_FILE].architecture]
        dataset = input_pipeline.make_training_dataset(
            training_shards,
            config,
            scenes=self.scenes,
            completed_steps=completed_steps,
            slots=self.replicas.get_local_slots(config.pairs_per_step),
            simulate_padding=config.trains_decoder and architecture.pads_images,
        )
        step_fn = loop.build_train_step(trainer, self.replicas, use_xla=self.execution.use_xla)
        try:
            loop.run_epochs(trainer, dataset, step_fn=step_fn, validate_fn=validate_fn, callbacks=callbacks)
        except DivergenceError:
            if self.replicas.is_chief:
                write_run_metadata(self.work_directory, self.metadata | {"diverged": True})
            raise

    def _restore_or_build_trainer(self) -> tuple[Trainer, Networks]:
        if not (self.work_directory / CHECKPOINT_FILE).exists():
            return build_trainer(self.config, self.replicas, source=self.init_source, spec=self.spec)
        # The run has its own copy of every network, so --init and the pretrained weights may have changed since.
        has_weight_files = (self.work_directory / DESCRIPTORS_FILE).exists()
        source = self.work_directory if has_weight_files else self.work_directory / BEST_DIRECTORY
        trainer, networks = build_trainer(self.config, self.replicas, source=source)
        self._check_stored_architecture(networks)
        restore_checkpoint(self.work_directory, trainer, networks, is_chief=self.replicas.is_chief)
        return trainer, networks

    def _check_stored_architecture(self, networks: Networks) -> None:
        """Rejects a `--spec` that differs from the architecture of the `networks` that a resumed run has loaded."""
        network_configs = self.spec.configs if self.spec else {}
        for component, network_config in network_configs.items():
            if network_config != networks[_FILES_BY_COMPONENT[component]].get_architecture_config():
                raise InputError(
                    f"{self.work_directory}: was started with a different {component} than --spec describes. Omit"
                    " --spec to resume, or use a new --workdir"
                )

    def _write_metadata(self, networks: Networks, *, is_new_run: bool) -> None:
        self.metadata["refiner"] = _identify_decoder(networks)
        write_run_metadata(self.work_directory, self.metadata)
        if is_new_run:
            init_directory = None if self.metadata["init"] == _PRETRAINED_INIT else self.init_source
            write_training_pairs(
                self.work_directory, records_directories=self.records_directories, init_directory=init_directory
            )

    def _make_tensorboard_callback(
        self, trainer: Trainer, validation_dataset: tf.data.Dataset, flow_validator: FlowValidator | None
    ) -> summaries.TensorBoardCallback:
        summary_fns = []
        if self.execution.write_detailed_summaries:
            if flow_validator:
                summary_fns.append(summaries.make_flow_summary(flow_validator))
            summary_fns += trainer.make_summaries(validation_dataset)
        inputs = {"data": self.metadata["data"], "init": self.metadata["init"] or "none"}
        return summaries.TensorBoardCallback(
            self.work_directory / LOG_DIRECTORY,
            self.config,
            summary_fns=summary_fns,
            hyperparameters=self.config.to_flags() | inputs,
            completed_steps=trainer.get_completed_steps(),
        )

    def _set_baseline(
        self, best_weights: BestWeightsCallback, tensorboard: summaries.TensorBoardCallback, *, completed_steps: int
    ) -> None:
        """Validates and logs the initial weights of a new run, or restores their results in a resumed one."""
        if completed_steps:
            init_source = None if self.spec else self.init_source  # with --spec, it lacks the initial decoder
            best_weights.resume_run(epoch=completed_steps // self.config.steps_per_epoch, init_directory=init_source)
            return
        initial_metrics = best_weights.start_run()
        tensorboard.write_metrics(initial_metrics)
        summaries.print_metrics(initial_metrics, epoch=0, epoch_count=self.config.epoch_count)


def run_training(
    records_directories: list[str],
    work_directory: PathLike,
    config: TrainConfig,
    *,
    scene_fn: SceneFunction | None = None,
    init: str | None = None,
    execution: ExecutionConfig | None = None,
    spec: dict[str, Any] | None = None,
    validate_flow: bool = True,
) -> ValidationReport | None:
    """Starts a run, or resumes it from its last completed epoch.

    Args:
        records_directories: The outputs of `tfflow convert` to train on.
        work_directory: The directory for the weights, the checkpoint and the logs.
        config: What to train, and how.
        scene_fn: The generator of scenes to train on, instead of the records or besides them.
        init: A work directory, a .keras file or "shipped", whose weights a new run starts from.
        execution: The devices, compilation and logging.
        spec: The decoded JSON of `--spec`: the architecture of the networks that are trained from scratch or grown.
        validate_flow: Whether to measure the flow error and select `best/` by it, rather than by the loss.

    Returns:
        The validation results, or None in a worker other than the chief and for a run that has stored none.
    """
    network_spec = None if spec is None else parse_spec(spec, config, has_init=bool(init))
    execution = execution or ExecutionConfig()
    if config.zoomed_pair_count and execution.distribution != "off":
        raise InputError(
            f"--zoomed_pairs is for one device, and cannot be used with --distribute={execution.distribution}"
        )
    replicas = start_replicas(execution.distribution)
    directory = to_tensorflow_location(work_directory)
    lock = files.lock_directory(directory) if replicas.is_chief else contextlib.nullcontext()
    try:
        with lock, report_corrupt_shards(records_directories), open_scene_source(scene_fn, config) as scenes:
            metadata = resolve_run_metadata(
                directory,
                config,
                records_directories=records_directories,
                uses_scenes=scenes is not None,
                init=init,
                replica_count=replicas.count,
            )
            _TrainingRun(
                records_directories=records_directories,
                scenes=scenes,
                work_directory=directory,
                metadata=metadata,
                config=dataclasses.replace(config, pairs_per_step=metadata["pairs_per_step"]),
                execution=execution,
                spec=network_spec,
                replicas=replicas,
                validate_flow=validate_flow,
            ).train_networks()
            return read_report(directory) if replicas.is_chief else None
    except _WORKER_FAILURE_ERRORS:
        if len(replicas.local_ids) == replicas.count:
            raise
        raise InputError("another worker has stopped or cannot be reached; start them all again to resume") from None
