"""The architectures by name, and the loading of networks, flow models and matchers from stored weights.

A source of weights is a work directory, a .keras file, or None for the pretrained weights. Importing this module needs
no TensorFlow, so the network classes are imported where they are used.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tfflow.core.errors import InputError
from tfflow.io import files
from tfflow.io.paths import Location, PathLike, to_location
from tfflow.models import weight_files
from tfflow.models.legacy import config as legacy_config
from tfflow.models.patchbatch.config import PAPER_PRESETS
from tfflow.models.pyramid import config as pyramid_config
from tfflow.models.pyramid.config import DEFAULT_PRESET, FLOW_MODEL_PRESETS, PRESETS, is_pipelined_preset
from tfflow.models.weight_files import DECODER_FILE, DESCRIPTORS_FILE, PRETRAINED_DIRECTORY, WeightFile
from tfflow.runtime.execution import ExecutionMode

if TYPE_CHECKING:
    from tfflow.models.base import Decoder, DescriptorNetwork, FeatureEncoder, FlowModel, Matcher

PRESET_NAMES = (*FLOW_MODEL_PRESETS, *PAPER_PRESETS)
PAPER_TRAINING_DEFAULTS = {  # batches of 256 triplets, sampled from whole images
    "loss": "hinge_sd",
    "margin": 100.0,
    "optimizer": "adadelta",
    "pairs_per_step": 4,
    "anchors": 64,
    "negatives": 1,
    "rescale_group": 256,
    "turns": True,
    "view_height": 2176,
    "view_width": 3840,
}
_COMPONENTS_BY_FILE = {DESCRIPTORS_FILE: "feature_pyramid", DECODER_FILE: "decoder"}


class _Constructors(NamedTuple):
    """The networks take an optional config and the keyword `seed`; the flow model takes both, a preset and a mode."""

    feature_pyramid: Callable[..., Any]
    decoder: Callable[..., Any] | None = None
    flow_model: Callable[..., Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """A descriptor network, and the decoder and presets that make a flow model of it if it is dense."""

    name: str  # in stored files
    network_name: str  # the value of --network
    import_constructors: Callable[[], _Constructors]
    # Relative to the pretrained directory, from the oldest revision to the current one. A work directory without a
    # decoder uses the revision that its descriptors file names, so a replaced file is moved and keeps its index here.
    pretrained_decoders: tuple[str, ...]
    uses_color: bool = True
    is_dense: bool = True  # it computes feature maps of whole images, which a flow model needs
    pads_images: bool = False  # to multiples of 32 px, so training must simulate that padding
    supports_warm_start: bool = False  # it was trained to start from the previous pair's flow
    config_classes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by component
    presets: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    training_preset: Any = None
    training_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # by flag name


def _import_pyramid() -> _Constructors:
    from tfflow.models.pyramid.decoder import FlowDecoder
    from tfflow.models.pyramid.feature_encoder import FeaturePyramid
    from tfflow.models.pyramid.model import PyramidFlowModel

    return _Constructors(feature_pyramid=FeaturePyramid, decoder=FlowDecoder, flow_model=PyramidFlowModel)


def _import_legacy() -> _Constructors:
    from tfflow.models.legacy.model import LegacyFlowModel
    from tfflow.models.legacy.networks import LegacyDecoder, LegacyFeaturePyramid

    return _Constructors(feature_pyramid=LegacyFeaturePyramid, decoder=LegacyDecoder, flow_model=LegacyFlowModel)


def _import_patchbatch(patch_size: int) -> _Constructors:
    from tfflow.models.patchbatch.network import PatchBatch

    return _Constructors(feature_pyramid=functools.partial(PatchBatch, patch_size))


def _define_patchbatch(*, patch_size: int) -> Architecture:
    return Architecture(
        name=f"patchbatch{patch_size}",
        network_name=f"patchbatch{patch_size}",
        import_constructors=functools.partial(_import_patchbatch, patch_size),
        pretrained_decoders=("v1/refiner.npz",),  # never run, but part of the stored fingerprints
        uses_color=False,
        is_dense=False,
        training_defaults=PAPER_TRAINING_DEFAULTS,
    )


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture(
            name=pyramid_config.ARCHITECTURE,
            network_name="pyramid",
            import_constructors=_import_pyramid,
            pretrained_decoders=("refiner.npz",),
            pads_images=True,
            supports_warm_start=True,
            config_classes={
                "feature_pyramid": pyramid_config.FeaturePyramidConfig,
                "decoder": pyramid_config.DecoderConfig,
            },
            presets=FLOW_MODEL_PRESETS,
            training_preset=pyramid_config.TRAINING_PRESET,
        ),
        Architecture(
            name=legacy_config.ARCHITECTURE,
            network_name="pyramid",
            import_constructors=_import_legacy,
            pretrained_decoders=("v1/refiner.npz",),
            config_classes={
                "feature_pyramid": legacy_config.FeaturePyramidConfig,
                "decoder": legacy_config.DecoderConfig,
            },
            presets=legacy_config.PRESETS,
            training_preset=legacy_config.TRAINING_PRESET,
        ),
        _define_patchbatch(patch_size=51),
        _define_patchbatch(patch_size=71),
    )
}
NETWORKS = {name: architecture for name, architecture in ARCHITECTURES.items() if name == architecture.network_name}


def register_keras_classes() -> None:
    """Imports every flow model class, which registers it for `keras.saving.load_model`."""
    for architecture in ARCHITECTURES.values():
        if architecture.is_dense:
            architecture.import_constructors()


def _get_architecture(name: str, *, origin: object) -> Architecture:
    if name not in ARCHITECTURES:
        raise InputError(f"{origin}: holds a {name} network, which this release lacks; upgrade tfflow")
    return ARCHITECTURES[name]


def _build_network(
    architecture_name: str, component: str, config: dict[str, Any] | None, *, seed: int | None, origin: object
) -> Any:
    architecture = _get_architecture(architecture_name, origin=origin)
    constructor = getattr(architecture.import_constructors(), component)
    try:
        if config:
            return constructor(architecture.config_classes[component].from_dict(config), seed=seed)
        return constructor(seed=seed)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{origin}: its config builds no network: {str(error).splitlines()[0]}") from None


def build_descriptor_network(
    architecture: str, config: dict[str, Any] | None = None, *, seed: int | None, origin: object = "--spec"
) -> DescriptorNetwork:
    """Builds an untrained descriptor network.

    Args:
        architecture: A key of `ARCHITECTURES`.
        config: The network's config as it is stored, or None for the default one.
        seed: The seed of the initial weights, or None if stored weights will replace them.
        origin: The file or flag that errors name.
    """
    network: DescriptorNetwork = _build_network(architecture, "feature_pyramid", config, seed=seed, origin=origin)
    return network


def build_decoder(
    architecture: str, config: dict[str, Any] | None = None, *, seed: int | None, origin: object = "--spec"
) -> Decoder:
    """Builds an untrained decoder, from the same arguments as `build_descriptor_network`."""
    decoder: Decoder = _build_network(architecture, "decoder", config, seed=seed, origin=origin)
    return decoder


def _get_decoder_revision(network: DescriptorNetwork | Decoder) -> int:
    """Returns the revision of the pretrained decoder that `network` was loaded with, or else the current one."""
    revision: int | None = getattr(network, "decoder_revision", None)
    return len(ARCHITECTURES[network.architecture].pretrained_decoders) - 1 if revision is None else revision


def serialize_network(network: DescriptorNetwork | Decoder) -> bytes:
    """Returns the bytes of the weight file of `network`."""
    return weight_files.serialize_variables(
        weight_files.get_named_variables(network),
        architecture=network.architecture,
        config=network.get_architecture_config(),
        decoder_revision=_get_decoder_revision(network),
    )


def save_network(path: Location, network: DescriptorNetwork | Decoder) -> None:
    """Writes the weight file of `network` atomically."""
    files.write_bytes(path, serialize_network(network))


def resolve_source(model: PathLike | None) -> Location | None:
    """Converts the public argument `model` to a source of weights."""
    return None if model is None else to_location(model)


def has_own_decoder(source: Location | None) -> bool:
    """Returns whether `source` holds a decoder, which a work directory of `--stage=descriptors` may not."""
    return source is None or weight_files.is_keras_file(source) or (source / DECODER_FILE).exists()


def _get_pretrained_decoder_path(architecture: str, *, revision: int, origin: object) -> Location:
    paths = _get_architecture(architecture, origin=origin).pretrained_decoders
    if revision not in range(len(paths)):
        raise InputError(f"{origin}: needs revision {revision} of the pretrained decoder; upgrade tfflow")
    return PRETRAINED_DIRECTORY / paths[revision]


def find_pretrained_decoder(descriptor_network: DescriptorNetwork) -> Location:
    """Returns the file of the pretrained decoder that goes with `descriptor_network`."""
    revision = _get_decoder_revision(descriptor_network)
    return _get_pretrained_decoder_path(descriptor_network.architecture, revision=revision, origin=DESCRIPTORS_FILE)


def find_weight_file(source: Location | None, file_name: str) -> Location:
    """Returns the file that holds one network of `source`.

    Args:
        source: The source of weights. One without a decoder gets the pretrained one that it was trained with.
        file_name: `DESCRIPTORS_FILE` or `DECODER_FILE`.
    """
    if source is None:
        return PRETRAINED_DIRECTORY / file_name
    if weight_files.is_keras_file(source):
        return source
    names = files.list_directory(source)
    if not names:
        raise InputError(f"{source}: is missing or empty")
    if DESCRIPTORS_FILE not in names:
        raise InputError(f"{source}: is not a work directory with a finished epoch")
    if file_name in names:
        return source / file_name
    descriptors = weight_files.read_weight_file(source / DESCRIPTORS_FILE)
    return _get_pretrained_decoder_path(
        descriptors.architecture, revision=descriptors.decoder_revision, origin=descriptors.path
    )


def read_weights(source: Location | None, file_name: str) -> WeightFile:
    """Reads one network of `source`, with the arguments of `find_weight_file`."""
    path = find_weight_file(source, file_name)
    if weight_files.is_keras_file(source):
        from tfflow.models.serialization import read_keras_file

        return read_keras_file(path, _COMPONENTS_BY_FILE[file_name])
    return weight_files.read_weight_file(path)


def compute_fingerprint(source: Location | None) -> str:
    """Hashes the files of `source`, so that the result changes whenever its weights do."""
    return weight_files.hash_files(find_weight_file(source, DESCRIPTORS_FILE), find_weight_file(source, DECODER_FILE))


def _restore_network(weights: WeightFile, component: str) -> Any:
    network = _build_network(weights.architecture, component, weights.config, seed=None, origin=weights.path)
    weights.assign_to(weight_files.get_named_variables(network))
    return network


def load_descriptor_network(source: Location | None) -> DescriptorNetwork:
    """Loads the descriptor network of `source`, of any architecture."""
    weights = read_weights(source, DESCRIPTORS_FILE)
    network: DescriptorNetwork = _restore_network(weights, "feature_pyramid")
    if not has_own_decoder(source):
        network.decoder_revision = weights.decoder_revision
    return network


def load_feature_pyramid(source: Location | None) -> FeatureEncoder:
    """Loads the descriptor network of `source`, and raises InputError unless a flow model can use it."""
    from tfflow.models.base import FeatureEncoder

    network = load_descriptor_network(source)
    if not isinstance(network, FeatureEncoder):
        raise InputError(
            f"{source}: holds a {network.architecture} network, which describes single patches and computes none of the"
            ' feature maps that the flow model needs; it runs only with preset="paper", and cannot be exported'
        )
    return network


def load_decoder(source: Location | None) -> Decoder:
    """Loads the decoder of `source`, or the pretrained one that goes with its descriptor network."""
    decoder: Decoder = _restore_network(read_weights(source, DECODER_FILE), "decoder")
    return decoder


def load_pretrained_decoder(descriptor_network: DescriptorNetwork) -> Decoder:
    """Loads the pretrained decoder that goes with `descriptor_network`."""
    weights = weight_files.read_weight_file(find_pretrained_decoder(descriptor_network))
    decoder: Decoder = _restore_network(weights, "decoder")
    return decoder


def assemble_flow_model(
    feature_pyramid: DescriptorNetwork, decoder: Decoder, *, preset: str | None, mode: ExecutionMode
) -> FlowModel:
    """Builds a flow model on the variables of two networks.

    Args:
        feature_pyramid: A dense descriptor network.
        decoder: A decoder of the same architecture.
        preset: The name of a preset, or None for the training preset.
        mode: How the model's stages are executed.
    """
    architecture = ARCHITECTURES[decoder.architecture]
    constructor = architecture.import_constructors().flow_model
    if constructor is None or feature_pyramid.architecture != decoder.architecture:
        raise InputError(
            f"the descriptor network has the architecture {feature_pyramid.architecture} and the decoder"
            f" {decoder.architecture}; they do not go together"
        )
    selected_preset = architecture.training_preset if preset is None else architecture.presets[preset]
    model: FlowModel = constructor(feature_pyramid, decoder, selected_preset, mode)
    return model


def load_flow_model(source: Location | None, *, preset: str, mode: ExecutionMode) -> FlowModel:
    """Loads the flow model of `source`, with one of the `FLOW_MODEL_PRESETS`."""
    return assemble_flow_model(load_feature_pyramid(source), load_decoder(source), preset=preset, mode=mode)


def check_preset(preset: str) -> None:
    """Raises InputError unless `preset` is one of `PRESET_NAMES`."""
    if preset not in PRESET_NAMES:
        raise InputError(f"unknown preset {preset!r}: choose one of {', '.join(PRESET_NAMES)}")


def load_matcher(source: Location | None, *, preset: str, mode: ExecutionMode) -> Matcher:
    """Loads the flow model of `source`, or the paper's pipeline around its descriptor network for a paper preset."""
    check_preset(preset)
    if preset in FLOW_MODEL_PRESETS:
        return load_flow_model(source, preset=preset, mode=mode)

    from tfflow.models.patchbatch.matcher import PaperMatcher
    from tfflow.models.patchbatch.pixel_descriptors import PixelDescriber

    return PaperMatcher(PixelDescriber(load_descriptor_network(source)), PAPER_PRESETS[preset])


def supports_warm_start(source: Location | None, *, preset: str) -> bool:
    """Returns whether the matcher's `estimate_with_warm_start` uses the previous flow."""
    if preset not in FLOW_MODEL_PRESETS or is_pipelined_preset(preset):
        return False
    weights = read_weights(source, DECODER_FILE)
    return _get_architecture(weights.architecture, origin=weights.path).supports_warm_start


def load_model(model: PathLike | None = None, preset: str = DEFAULT_PRESET) -> FlowModel:
    """Loads the flow model as a `keras.Model`.

    Args:
        model: A work directory, a .keras file that holds one flow model, or None for the pretrained weights.
        preset: "realtime", "fast", "balanced" or "accurate". It replaces the preset that a .keras file was saved with.

    Returns:
        A model that maps `[first, second]`, RGB images [B, H, W, 3] of any dtype and range, to a dict of "flow"
        (float32 [B, H, W, 2], px), "confidence" (float32 [B, H, W]) and "occlusion" (bool [B, H, W]).
    """
    check_preset(preset)
    if preset not in FLOW_MODEL_PRESETS:
        raise InputError(
            f'preset="{preset}" is no Keras model and cannot be exported: its PatchMatch needs XLA and its region'
            f" filter OpenCV; choose one of {', '.join(PRESETS)}"
        )
    return load_flow_model(resolve_source(model), preset=preset, mode=ExecutionMode.GRAPH)
