"""The flow model in Keras files: how it saves and loads its weights, and how to read it out of a user's model.

Keras addresses weights by attribute names, class names and positions, so any refactoring would break stored files.
The flow model instead stores all weights in its own HDF5 group, as "component.layer.variable", next to a JSON dataset
with its config. That group is self-contained: reading it needs none of the user's classes and runs no stored code.
"""

import io
import json
import zipfile
from typing import Any

import h5py
import keras
import numpy as np

from tfflow import migrations
from tfflow.core.errors import InputError
from tfflow.io import files
from tfflow.io.paths import Location
from tfflow.models.weight_files import FORMAT_VERSION, Variables, WeightFile, assign_arrays
from tfflow.runtime.private_api import get_h5_group

_COMPONENTS = ("feature_pyramid", "decoder")
_METADATA_KEY = "tfflow_metadata"
_VARIABLES_GROUP = "vars"  # Keras's name for the group with a layer's own variables

type _Arrays = dict[str, np.ndarray]  # by "layer/variable"


def _format_dataset_name(component: str, variable_name: str) -> str:
    return f"{component}.{variable_name.replace('/', '.')}"  # a slash would create a subgroup


def _select_arrays(store: Any, component: str) -> _Arrays:
    """Reads the arrays of `component` from a mapping of dataset names."""
    arrays = {}
    for dataset_name in store.keys():  # noqa: SIM118, Keras's store is not iterable
        if dataset_name.startswith(f"{component}."):
            layer_name, _, variable_name = dataset_name.removeprefix(f"{component}.").rpartition(".")
            arrays[f"{layer_name}/{variable_name}"] = np.asarray(store[dataset_name])
    return arrays


def _find_datasets(group: h5py.Group) -> dict[str, h5py.Dataset]:
    """Returns the datasets below `group` by relative path, except links and datasets that refer to other files."""
    datasets = {}

    def collect_dataset(path: str, node: h5py.HLObject) -> None:
        if isinstance(node, h5py.Dataset) and not node.external and not node.is_virtual:
            datasets[path] = node

    group.visititems(collect_dataset)
    return datasets


def _read_old_arrays(model_group: h5py.Group, component: str, *, architecture: str) -> _Arrays:
    """Reads the arrays of `component` from the HDF5 group of a model that 0.4.0 saved."""
    arrays = {}
    for path, dataset in _find_datasets(model_group).items():
        if path.startswith(f"{migrations.OLD_KERAS_GROUPS[component]}/"):
            layer_name = dataset.parent.attrs["name"]
            dataset_name = path.rpartition("/")[2]
            name = migrations.migrate_keras_variable_name(layer_name, dataset_name, architecture=architecture)
            arrays[name] = np.asarray(dataset)
    return arrays


def _decode_metadata(dataset: Any, origin: Location | str) -> dict[str, Any]:
    metadata: dict[str, Any] = json.loads(np.asarray(dataset).tobytes())
    files.check_version(origin, metadata["format_version"], max_version=FORMAT_VERSION)
    return metadata


class NamedWeightsModel(keras.Model):
    """A model that Keras saves and loads by layer name. All its weights are in `feature_pyramid` and `decoder`."""

    architecture: str

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Pins the class name, which Keras uses as the address of this model inside a user's model."""
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("tfflow."):
            cls.__name__ = "FlowModel"

    def __dir__(self) -> list[str]:
        """Omits the networks, since Keras saves and loads every layer that it finds through `dir`."""
        return [name for name in super().__dir__() if name not in (*_COMPONENTS, "layers")]

    def _get_component_variables(self, component: str) -> Variables:
        """Returns the weights by "layer/variable", without the name scope of a user's layer that has built them."""
        weights = getattr(self, component).weights
        return {"/".join(variable.path.split("/")[-2:]): variable for variable in weights}

    def save_own_variables(self, store: Any) -> None:
        metadata = {"format_version": FORMAT_VERSION, "config": self.get_config()}
        store[_METADATA_KEY] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        for component in _COMPONENTS:
            for name, variable in self._get_component_variables(component).items():
                store[_format_dataset_name(component, name)] = variable

    def load_own_variables(self, store: Any) -> None:
        origin = f"the Keras file of the layer {self.name!r}"
        has_named_weights = _METADATA_KEY in store
        if has_named_weights:
            _decode_metadata(store[_METADATA_KEY], origin)
        elif not isinstance(get_h5_group(store), h5py.Group):
            raise InputError(f"{origin}: holds no weights for it")
        for component in _COMPONENTS:
            if has_named_weights:
                arrays = _select_arrays(store, component)
            else:
                arrays = _read_old_arrays(get_h5_group(store).parent, component, architecture=self.architecture)
            assign_arrays(arrays, self._get_component_variables(component), origin=origin)


def _find_model_groups(dataset_paths: list[str]) -> set[str]:
    """Returns the HDF5 path of each flow model, with a trailing slash unless it is the root."""
    markers = (f"/{_VARIABLES_GROUP}/{_METADATA_KEY}", f"/{migrations.OLD_KERAS_GROUPS['decoder']}/")
    group_paths = set()
    for path in dataset_paths:
        for marker in markers:
            prefix, separator, _ = f"/{path}".partition(marker)
            if separator:
                group_paths.add(f"{prefix}/".removeprefix("/"))
    return group_paths


def _read_component(path: Location, archive: zipfile.ZipFile, weights: h5py.File, component: str) -> WeightFile:
    datasets = _find_datasets(weights)
    group_paths = _find_model_groups(list(datasets))
    if not group_paths:
        raise InputError(f"{path}: holds no tfflow flow model")
    if len(group_paths) > 1:
        raise InputError(f"{path}: holds {len(group_paths)} tfflow flow models; save the one to use to its own file")
    (group_path,) = group_paths
    prefix = f"{group_path}{_VARIABLES_GROUP}/"
    store = {name.removeprefix(prefix): dataset for name, dataset in datasets.items() if name.startswith(prefix)}

    if _METADATA_KEY in store:
        config = _decode_metadata(store[_METADATA_KEY], path)["config"]
        arrays = _select_arrays(store, component)
    else:
        config = next(migrations.find_keras_model_configs(json.loads(archive.read("config.json"))), None)
        if config is None:
            raise InputError(f"{path}: lacks the flow model's config; load it with Keras and save it again")
        arrays = _read_old_arrays(weights[f"/{group_path}"], component, architecture=config["architecture"])
    return WeightFile(path=path, arrays=arrays, architecture=config["architecture"], config=config[component])


def read_keras_file(path: Location, component: str) -> WeightFile:
    """Reads one network of the flow model in a .keras file, without deserializing any Keras object.

    Args:
        path: A file that holds one flow model, by itself or at any depth of a user's model.
        component: "feature_pyramid" or "decoder".

    Raises:
        InputError: If the file is missing or corrupt, or holds no flow model or several.
    """
    content = files.read_bytes(path)
    try:
        with (
            zipfile.ZipFile(io.BytesIO(content)) as archive,
            h5py.File.in_memory(archive.read("model.weights.h5")) as weights,
        ):
            return _read_component(path, archive, weights, component)
    except InputError:
        raise
    except OSError, ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile:
        raise InputError(f"{path}: is corrupt, or is not a .keras file") from None
