"""The configuration of a sequence run, which is independent of the input sequence."""

import dataclasses
import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfflow.evaluation.vectors import GridConfig
from tfflow.io.frames import SelectionConfig
from tfflow.io.paths import Location, to_absolute
from tfflow.io.result_files import StorageConfig

_MASK_FINGERPRINT_LENGTH = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceConfig:
    """What to compute for a frame sequence, and where to write it.

    Attributes:
        state_directory: The directory for the statistics and the temporary files. If flow is written, its directory.
        output_directories: The directory for each attribute of `Result` that is written, and for "quiver".
        model: The location of the weights, or None for the pretrained ones.
        weights_fingerprint: Identifies the weights of `model`.
        preset: The name of the preset.
        uses_warm_start: Whether the flow of a pair depends on that of the previous pair.
        mask: Bool [H, W], True at valid pixels; or None.
        selection: Which pairs are computed, and at which size.
        storage: The format of the flow files.
        grid: The grid and the units of vector files and quiver plots.
        visualization_path: A video file or a directory, which is rendered from the flow files at the end; or None.
        visualization_scale: The magnitude in px that gets full saturation, or None to derive it from the flow.
        requires_statistics: Whether a pair is complete only if its statistics are stored too.
    """

    state_directory: Path
    output_directories: dict[str, Path]
    model: Location | None
    weights_fingerprint: str
    preset: str
    uses_warm_start: bool
    mask: np.ndarray | None
    selection: SelectionConfig
    storage: StorageConfig
    grid: GridConfig = dataclasses.field(default_factory=GridConfig)
    visualization_path: Path | None
    visualization_scale: float | None
    requires_statistics: bool

    def get_provenance(self) -> dict[str, str | None]:
        """Returns the identity of the weights, the preset and the mask, by their keys in a directory's metadata."""
        mask_fingerprint = None
        if self.mask is not None:
            mask_fingerprint = hashlib.sha256(self.mask.tobytes()).hexdigest()[:_MASK_FINGERPRINT_LENGTH]
        return {"weights": self.weights_fingerprint, "preset": self.preset, "mask": mask_fingerprint}

    def _map_output_paths(self, map_fn: Callable[[Path], Path]) -> SequenceConfig:
        return dataclasses.replace(
            self,
            state_directory=map_fn(self.state_directory),
            output_directories={field: map_fn(directory) for field, directory in self.output_directories.items()},
            visualization_path=None if self.visualization_path is None else map_fn(self.visualization_path),
        )

    def append_subdirectory(self, subdirectory: Path) -> SequenceConfig:
        """Returns a copy that writes to `subdirectory` of each output directory."""
        return self._map_output_paths(lambda directory: directory / subdirectory)

    def make_paths_absolute(self) -> SequenceConfig:
        """Returns a copy whose paths are valid in any working directory, such as that of a Beam worker."""
        model = None if self.model is None else to_absolute(self.model)
        return dataclasses.replace(self._map_output_paths(Path.absolute), model=model)
