"""Weight files and checkpoints: named arrays in an .npz, with a format version and JSON metadata.

Nothing in them is unpickled. Importing this module needs no TensorFlow.
"""

import dataclasses
import hashlib
import io
import json
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.io import files
from tfflow.io.paths import Location

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 3
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "weights"
DESCRIPTORS_FILE = "descriptors.npz"
DECODER_FILE = "refiner.npz"
_METADATA_KEY = "metadata"

type Variables = dict[str, keras.Variable]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightFile:
    """The content of a weight file or a checkpoint, with the current names and keys whatever its format version."""

    path: Location
    arrays: dict[str, np.ndarray]
    architecture: str
    config: dict[str, Any]  # empty in a checkpoint, and for a network that has only its default config
    decoder_revision: int = 0  # of a descriptor network: the index of the pretrained decoder that goes with it

    def assign_to(self, variables: Variables) -> None:
        """Sets `variables`, which must have exactly the names and shapes of the arrays."""
        assign_arrays(self.arrays, variables, origin=self.path)


def assign_arrays(arrays: dict[str, np.ndarray], variables: Variables, *, origin: object) -> None:
    """Sets `variables` to `arrays`. Raises an InputError that names `origin` unless all names and shapes match."""
    stored_shapes = {name: array.shape for name, array in arrays.items()}
    expected_shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
    if stored_shapes != expected_shapes:
        raise InputError(f"{origin}: holds the weights of a different network")
    for name, variable in variables.items():
        variable.assign(arrays[name])


def get_named_variables(network: keras.Model) -> Variables:
    """Returns the weights of `network` by their "layer/variable" names."""
    return {variable.path: variable for variable in network.weights}


def serialize_variables(
    variables: Variables, *, architecture: str, config: dict[str, Any], decoder_revision: int = 0
) -> bytes:
    """Returns the bytes of a weight file. `WeightFile` describes the arguments."""
    metadata = {"architecture": architecture, "config": config, "decoder_revision": decoder_revision}
    arrays = {_METADATA_KEY: np.frombuffer(json.dumps(metadata).encode(), np.uint8)}
    arrays |= {name: variable.numpy() for name, variable in variables.items()}
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
    return buffer.getvalue()


def write_checkpoint(path: Location, variables: Variables, *, architecture: str) -> None:
    """Writes the `variables` of a training run atomically."""
    files.write_bytes(path, serialize_variables(variables, architecture=architecture, config={}))


def _pop_metadata(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    for key in (_METADATA_KEY, migrations.OLD_METADATA_KEY):
        if key in arrays:
            return dict(json.loads(arrays.pop(key).tobytes()))
    return {}


def read_weight_file(path: Location) -> WeightFile:
    """Reads a weight file or a checkpoint of the current or any earlier format version.

    Raises:
        InputError: If the file is missing, corrupt, or of a later format version.
    """
    content = files.read_bytes(path)
    try:
        arrays = dict(np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False))
        format_version = int(arrays.pop("format_version"))
        files.check_version(path, format_version, max_version=FORMAT_VERSION)
        metadata = _pop_metadata(arrays)
        arrays, metadata = migrations.migrate_weight_file(arrays, metadata, format_version=format_version)
        return WeightFile(
            path=path,
            arrays=arrays,
            architecture=str(metadata["architecture"]),
            config=dict(metadata["config"]),
            decoder_revision=int(metadata["decoder_revision"]),
        )
    except InputError:
        raise
    except ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile:
        raise InputError(f"{path}: is corrupt, or was not written by tfflow") from None


def is_keras_file(source: Location | None) -> bool:
    """Returns whether a source of weights is a .keras file, as opposed to a work directory of any name."""
    return source is not None and source.name.endswith(".keras") and not (source / DESCRIPTORS_FILE).exists()


def hash_files(*paths: Location) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of the files' concatenated bytes."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(files.read_bytes(path))
    return digest.hexdigest()[:16]
