"""The files of one image pair, and how they are read into a `FlowPair`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tfflow.datasets.pair import FlowPair, GroundTruth, PairSource
from tfflow.io import images
from tfflow.io.flow_files import read_flow, to_flow_and_mask


def find_existing_file(*paths: Path) -> Path | None:
    """Returns the first of `paths` that is a file, or None."""
    return next((path for path in paths if path.is_file()), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairFiles:
    """The paths of a pair's files. The image paths may not exist; any other path is None if its file is absent.

    Attributes:
        name: As in `PairSource`, like `scene`, `frame_id` and `split`.
        flow_path: Ground truth for all pixels.
        visible_flow_path: Ground truth for the pixels that stay visible.
        read_flow_fn: Returns float32 flow in px, [H, W, 2] or Spring's [H, W, 4, 2], and its bool [H, W] validity.
        read_mask_fn: Returns a bool [H, W] mask.
    """

    name: str
    scene: str
    frame_id: str
    image1_path: Path
    image2_path: Path
    flow_path: Path | None = None
    visible_flow_path: Path | None = None
    occlusion_mask_path: Path | None = None
    invalid_mask_path: Path | None = None
    object_mask_path: Path | None = None
    read_flow_fn: Callable[[Path], tuple[np.ndarray, np.ndarray]] = read_flow
    read_mask_fn: Callable[[Path], np.ndarray] = images.read_mask
    split: str | None = None

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files that `load_pair` reads."""
        return tuple(value for value in vars(self).values() if isinstance(value, Path))

    def list_missing_files(self) -> list[str]:
        """Lists the paths of the missing images, and "ground truth" if there is no flow file."""
        missing_files = [str(path) for path in (self.image1_path, self.image2_path) if not path.is_file()]
        if not (self.flow_path or self.visible_flow_path):
            missing_files.append("ground truth")
        return missing_files

    def to_source(self) -> PairSource:
        """Returns a source that reads these files on demand."""
        return PairSource(
            name=self.name,
            scene=self.scene,
            frame_id=self.frame_id,
            load_pair=self.load_pair,
            paths=self.paths,
            split=self.split,
        )

    def load_pair(self) -> FlowPair:
        """Reads the images, flow files and masks, and checks that they all have the same size."""
        images_by_path = {path: images.read_image(path) for path in (self.image1_path, self.image2_path)}
        flows_by_path = {path: self.read_flow_fn(path) for path in (self.flow_path, self.visible_flow_path) if path}
        mask_paths = (self.occlusion_mask_path, self.invalid_mask_path, self.object_mask_path)
        masks_by_path = {path: self.read_mask_fn(path) for path in mask_paths if path}

        arrays_by_path = images_by_path | masks_by_path | {path: flow for path, (flow, _) in flows_by_path.items()}
        images.check_same_size({str(path): array for path, array in arrays_by_path.items()})
        ground_truth = self._build_ground_truth(flows_by_path, masks_by_path)
        return FlowPair(images_by_path[self.image1_path], images_by_path[self.image2_path], ground_truth)

    def _build_ground_truth(
        self, flows_by_path: dict[Path, tuple[np.ndarray, np.ndarray]], masks_by_path: dict[Path, np.ndarray]
    ) -> GroundTruth:
        flow, valid = next(iter(flows_by_path.values()))  # of `flow_path`, or else of `visible_flow_path`
        subpixel_flow = None
        if flow.ndim == 4:
            subpixel_flow = flow
            flow, valid = to_flow_and_mask(subpixel_flow[:, :, 0], valid)
        if self.invalid_mask_path:
            flow, valid = to_flow_and_mask(flow, valid & ~masks_by_path[self.invalid_mask_path])

        occluded = None
        if self.visible_flow_path:
            _, visible_mask = flows_by_path[self.visible_flow_path]
            occluded = valid & ~visible_mask
        elif self.occlusion_mask_path:
            occluded = masks_by_path[self.occlusion_mask_path]
        return GroundTruth(
            flow=flow,
            valid=valid,
            occluded=occluded,
            foreground=masks_by_path[self.object_mask_path] if self.object_mask_path else None,
            covers_occluded=self.flow_path is not None,
            subpixel_flow=subpixel_flow,
        )
