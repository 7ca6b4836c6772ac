"""The datasets that have ground truth on disk, by their --dataset name."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tfflow.core.errors import InputError
from tfflow.datasets import layouts
from tfflow.datasets.pair_files import PairFiles
from tfflow.datasets.pairs_csv import read_pairs_csv

KITTI_CAMERAS = {"kitti2012": ("image_0", "colored_0"), "kitti2015": ("image_2",)}
_MAX_ROOT_CANDIDATES = 100  # subdirectories that are searched when the root contains no pair

type _FindPairsFn = Callable[[Path], Iterator[PairFiles]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Layout:
    """How a dataset is stored.

    Attributes:
        find_pairs: Yields the pairs under a root.
        find_evaluation_pairs: Replaces `find_pairs` in evaluation, if the dataset has a labeled test split.
        description: The expected files, for error messages.
        root_is_file: Whether the root is a file instead of a directory.
    """

    find_pairs: _FindPairsFn
    find_evaluation_pairs: _FindPairsFn | None = None
    description: str
    root_is_file: bool = False


_LAYOUTS = {
    "kitti2012": _Layout(
        find_pairs=partial(layouts.find_kitti_flow_pairs, cameras=KITTI_CAMERAS["kitti2012"]),
        description="training/image_0 (or colored_0)/NNNNNN_{10,11}.png and training/flow_{noc,occ}/NNNNNN_10.png",
    ),
    "kitti2015": _Layout(
        find_pairs=partial(layouts.find_kitti_flow_pairs, cameras=KITTI_CAMERAS["kitti2015"]),
        description="training/image_2/NNNNNN_{10,11}.png and training/flow_{noc,occ}/NNNNNN_10.png",
    ),
    "kitti2015_stereo": _Layout(
        find_pairs=layouts.find_kitti_stereo_pairs,
        description="training/{image_2,image_3,disp_noc_0}/NNNNNN_10.png",
    ),
    "sintel": _Layout(
        find_pairs=layouts.find_sintel_pairs,
        description="training/{clean,final}/SCENE/frame_NNNN.png and training/flow/SCENE/frame_NNNN.flo",
    ),
    "middlebury": _Layout(
        find_pairs=layouts.find_middlebury_pairs,
        description="other-data/SCENE/frame{10,11}.png and other-gt-flow/SCENE/flow10.flo",
    ),
    "chairs": _Layout(
        find_pairs=layouts.find_chairs_pairs,
        find_evaluation_pairs=partial(layouts.find_chairs_pairs, validation_only=True),
        description="data/NNNNN_{img1.ppm,img2.ppm,flow.flo}",
    ),
    "things": _Layout(
        find_pairs=partial(layouts.find_things_pairs, splits=("TRAIN",)),
        find_evaluation_pairs=partial(layouts.find_things_pairs, splits=("TEST", "TRAIN")),
        description=(
            "frames_{clean,final}pass/TRAIN/A/NNNN/left/*.png and optical_flow/TRAIN/A/NNNN/into_future/left/*.pfm"
        ),
    ),
    "things_subset": _Layout(
        find_pairs=partial(layouts.find_things_subset_pairs, splits=("train",)),
        find_evaluation_pairs=partial(layouts.find_things_subset_pairs, splits=("val", "train")),
        description="train/image_clean/left/NNNNNNN.png and train/flow/left/into_future/NNNNNNN.flo",
    ),
    "spring": _Layout(
        find_pairs=layouts.find_spring_pairs,
        description="train/NNNN/frame_left/frame_left_NNNN.png and train/NNNN/flow_FW_left/flow_FW_left_NNNN.flo5",
    ),
    "tartanair": _Layout(
        find_pairs=layouts.find_tartanair_pairs,
        description=(
            "ENVIRONMENT/DIFFICULTY/PNNN with image_left and flow/*_flow.npy, or with image_CAMERA and"
            " flow_CAMERA/*_flow.png or *_flow.npz"
        ),
    ),
    "hd1k": _Layout(
        find_pairs=layouts.find_hd1k_pairs,
        description="hd1k_input/image_2/SSSSSS_FFFF.png and hd1k_flow_gt/flow_occ/SSSSSS_FFFF.png",
    ),
    "pairs": _Layout(
        find_pairs=read_pairs_csv,
        description="a CSV file with the columns first,second,flow, whose paths are relative to it",
        root_is_file=True,
    ),
}
DATASETS = tuple(_LAYOUTS)


@dataclasses.dataclass(frozen=True)
class PairListing:
    """The complete pairs of a dataset, and one message for each incomplete pair."""

    pairs: list[PairFiles] = dataclasses.field(default_factory=list)
    skipped: list[str] = dataclasses.field(default_factory=list)


def _find_adjacent_root(root: Path, find_pairs: _FindPairsFn) -> Path | None:
    """Returns the parent or subdirectory of `root` that contains a complete pair, if there is one."""
    parent = root / ".." if root.name in ("", "..") else root.parent
    subdirectories = sorted(root.glob("[!.]*/"))[:_MAX_ROOT_CANDIDATES]
    for directory in (parent, *subdirectories):
        with contextlib.suppress(OSError):
            if any(not pair.list_missing_files() for pair in find_pairs(directory)):
                return directory
    return None


def list_pairs(dataset: str, root: Path, *, for_evaluation: bool = False) -> PairListing:
    """Lists the pairs of a dataset that have both images and ground truth.

    Args:
        dataset: One of `DATASETS`.
        root: The dataset's top directory, or the CSV file of the "pairs" dataset.
        for_evaluation: Whether to prefer the dataset's labeled test split to its training split.

    Returns:
        A listing with at least one pair.

    Raises:
        InputError: If `root` does not exist or contains no complete pair.
    """
    layout = _LAYOUTS[dataset]
    if layout.root_is_file and not root.is_file():
        raise InputError(f"{root}: no such file; expected {layout.description}")
    if not layout.root_is_file and not root.is_dir():
        raise InputError(f"{root}: no such directory; expected {layout.description}")
    find_pairs = layout.find_pairs
    if for_evaluation and layout.find_evaluation_pairs:
        find_pairs = layout.find_evaluation_pairs

    listing = PairListing()
    for pair in find_pairs(root):
        if missing_files := pair.list_missing_files():
            listing.skipped.append(f"{pair.name}: no {', no '.join(missing_files)}")
        else:
            listing.pairs.append(pair)
    if listing.pairs:
        return listing

    problem = f"{root}: contains no complete {dataset} pair"
    adjacent_root = None if layout.root_is_file else _find_adjacent_root(root, find_pairs)
    if adjacent_root:
        raise InputError(f"{problem}, but {adjacent_root} does; specify that as the root")
    example = f" ({listing.skipped[0]})" if listing.skipped else ""
    raise InputError(f"{problem}{example}; expected {layout.description}")


def list_evaluation_pairs(entries: list[str]) -> dict[str, PairListing]:
    """Lists the evaluation pairs of DATASET=ROOT `entries` by dataset. Several roots of one dataset are merged."""
    listings: dict[str, PairListing] = {}
    for entry in entries:
        name, _, root = entry.partition("=")
        dataset = name.lower()
        if dataset not in DATASETS or not root:
            raise InputError(f"{entry}: expected DATASET=ROOT, with one of {', '.join(DATASETS)}")
        listing = list_pairs(dataset, Path(root), for_evaluation=True)
        merged_listing = listings.setdefault(dataset, PairListing())
        merged_listing.pairs.extend(listing.pairs)
        merged_listing.skipped.extend(listing.skipped)
    return listings
