"""The pairs of any dataset, whether they are read from files or generated."""

import functools
from pathlib import Path

import numpy as np

from data_prep.config import IMAGES, SYNTHETIC, VIDEO, SceneConfig
from data_prep.synthetic.generator import generate_scene
from data_prep.synthetic.scene_types import SceneMode
from tfflow.core.errors import InputError
from tfflow.datasets import catalog
from tfflow.datasets.pair import FlowPair, PairSource
from tfflow.io import images
from tfflow.io.frame_order import sort_naturally
from tfflow.io.frame_sequence import ImageSource, list_image_files, list_image_sources
from tfflow.io.paths import to_local_path
from tfflow.io.video.discovery import find_videos


def _generate_pair(config: SceneConfig, index: int, *, photograph: np.ndarray | None = None) -> FlowPair:
    mode = SceneMode.from_flags(
        hard=config.hard, varied=config.varied, footage=config.footage, extended=config.extended
    )
    return generate_scene(config.seed, index, (config.height, config.width), mode=mode, photograph=photograph)


def _generate_pair_from_image(config: SceneConfig, index: int, image_source: ImageSource) -> FlowPair:
    pixels = next(image_source.read_remaining_pages())
    image = images.to_image(pixels, str(image_source)).astype(np.float32)
    value_range = np.ptp(image) or np.float32(1)
    return _generate_pair(config, index, photograph=(image - image.min()) / value_range)


def _list_synthetic_sources(config: SceneConfig) -> list[PairSource]:
    sources = []
    for index in range(config.pair_count):
        name = f"{index:07d}"
        load_pair = functools.partial(_generate_pair, config, index)
        sources.append(PairSource(name=name, scene=name, frame_id="", load_pair=load_pair))
    return sources


def _list_photograph_sources(directory: Path, config: SceneConfig) -> list[PairSource]:
    """Distributes the pairs evenly over the images in `directory`. The pairs of one file form a scene."""
    if directory.is_file():
        raise InputError(f"{directory}: is not a directory of images; for a video, use --dataset={VIDEO}")
    image_paths = sort_naturally(list_image_files(directory))
    image_sources = [image_source for path in image_paths for image_source in list_image_sources(path)]
    if not image_sources and find_videos(directory, excluded_paths=()):
        raise InputError(f"{directory}: contains videos, not images; use --dataset={VIDEO}")
    if not image_sources:
        suffixes = ", ".join(images.FRAME_SUFFIXES)
        raise InputError(f"{directory}: contains no images; expected files that end in {suffixes}")
    sources = []
    for index in range(config.pair_count):
        image_source = image_sources[index * len(image_sources) // config.pair_count]
        source = PairSource(
            name=f"{image_source.path.name}/{index:07d}",
            scene=image_source.path.name,
            frame_id=f"{index:07d}",
            load_pair=functools.partial(_generate_pair_from_image, config, index, image_source),
            paths=(image_source.path,),
        )
        sources.append(source)
    return sources


def list_sources(
    dataset: str, root: str | None, config: SceneConfig, *, for_evaluation: bool = False
) -> tuple[list[PairSource], list[str]]:
    """Lists the pairs of a dataset without loading them.

    Args:
        dataset: `SYNTHETIC`, `IMAGES` or one of `catalog.DATASETS`.
        root: The dataset's location. `SYNTHETIC` ignores it.
        config: The options of `SYNTHETIC` and `IMAGES`.
        for_evaluation: Whether to prefer the dataset's labeled test split to its training split.

    Returns:
        The complete pairs, and one message for each incomplete pair.
    """
    if dataset == SYNTHETIC:
        return _list_synthetic_sources(config), []
    if not root:
        raise InputError(f"--root is required for --dataset={dataset}")
    if dataset == IMAGES:
        return _list_photograph_sources(to_local_path(root), config), []
    listing = catalog.list_pairs(dataset, to_local_path(root), for_evaluation=for_evaluation)
    return [pair.to_source() for pair in listing.pairs], listing.skipped
