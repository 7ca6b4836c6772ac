"""The official directory layouts of the datasets.

Files are paired by name, never by position, so a missing file does not shift other pairs. Each `find_*_pairs` function
takes the dataset's root directory and also yields incomplete pairs, which `catalog.list_pairs` reports.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tfflow.core.errors import InputError
from tfflow.datasets import ground_truth_files
from tfflow.datasets.pair_files import PairFiles, find_existing_file
from tfflow.io.files import read_text

_STEREO_CAMERAS = ("left", "right")
_SINTEL_PASSES = ("clean", "final")
_CHAIRS_RELEASE_DIRECTORY = "FlyingChairs_release"
_CHAIRS_SPLIT_FILE = "FlyingChairs_train_val.txt"
_CHAIRS_SPLITS_BY_LABEL = {"1": "train", "2": "validation"}
_THINGS_PASSES = ("frames_cleanpass", "frames_finalpass")
_THINGS_FRAME_STEPS = {"into_future": 1, "into_past": -1}
_SPRING_FRAME_STEPS = {"FW": 1, "BW": -1}
_TARTANAIR_DIRECTORY_DEPTH = 3  # environment, difficulty, trajectory


def _list_file_ids(directories: Iterable[Path], pattern: str) -> list[str]:
    """Lists the distinct values of the group in the regular expression `pattern` over the file names, sorted."""
    file_ids = set()
    for directory in filter(Path.is_dir, directories):
        for path in directory.iterdir():
            if match := re.fullmatch(pattern, path.name):
                file_ids.add(match[1])
    return sorted(file_ids)


def _list_subdirectory_names(*directories: Path) -> list[str]:
    return sorted({path.name for directory in directories for path in directory.glob("[!.]*") if path.is_dir()})


def _select_kitti_camera(directories: list[Path], image_names: tuple[str, str]) -> Path:
    """Returns the first of `directories` that contains the most of `image_names`."""
    return max(directories, key=lambda directory: sum((directory / name).is_file() for name in image_names))


def find_kitti_flow_pairs(root: Path, *, cameras: tuple[str, ...]) -> Iterator[PairFiles]:
    """Yields the pairs of KITTI 2012 or 2015. `cameras` names the image directories in order of preference."""
    base = root / "training"
    camera_directories = [base / camera for camera in cameras]
    for pair_id in _list_file_ids([base / "flow_noc", base / "flow_occ", *camera_directories], r"(\d+)_1[01]\.png"):
        name1 = f"{pair_id}_10.png"
        name2 = f"{pair_id}_11.png"
        image_directory = _select_kitti_camera(camera_directories, (name1, name2))
        yield PairFiles(
            name=f"{pair_id}_10",
            scene=pair_id,
            frame_id=pair_id,
            image1_path=image_directory / name1,
            image2_path=image_directory / name2,
            flow_path=find_existing_file(base / "flow_occ" / name1),
            visible_flow_path=find_existing_file(base / "flow_noc" / name1),
            object_mask_path=find_existing_file(base / "obj_map" / name1),
        )


def find_kitti_stereo_pairs(root: Path) -> Iterator[PairFiles]:
    """Yields the left and right images of KITTI 2015, with disparity as horizontal flow."""
    base = root / "training"
    for pair_id in _list_file_ids([base / "disp_noc_0", base / "image_3"], r"(\d+)_10\.png"):
        file_name = f"{pair_id}_10.png"
        yield PairFiles(
            name=f"{pair_id}_10",
            scene=pair_id,
            frame_id=pair_id,
            image1_path=base / "image_2" / file_name,
            image2_path=base / "image_3" / file_name,
            visible_flow_path=find_existing_file(base / "disp_noc_0" / file_name),
            read_flow_fn=ground_truth_files.read_kitti_disparity,
        )


def _list_sintel_frame_indices(directories: list[Path], *, extension: str) -> set[int]:
    return set(map(int, _list_file_ids(directories, rf"frame_(\d{{4}})\.{extension}")))


def _locate_sintel_pair(base: Path, *, render_pass: str, scene: str, frame_index: int) -> PairFiles:
    stem = f"frame_{frame_index:04d}"
    occlusion_paths = [base / name / scene / f"{stem}.png" for name in ("occlusions", "occlusion")]
    return PairFiles(
        name=f"{render_pass}/{scene}/{stem}",
        scene=scene,
        frame_id=stem,
        image1_path=base / render_pass / scene / f"{stem}.png",
        image2_path=base / render_pass / scene / f"frame_{frame_index + 1:04d}.png",
        flow_path=find_existing_file(base / "flow" / scene / f"{stem}.flo"),
        occlusion_mask_path=find_existing_file(*occlusion_paths),
        invalid_mask_path=find_existing_file(base / "invalid" / scene / f"{stem}.png"),
    )


def find_sintel_pairs(root: Path) -> Iterator[PairFiles]:
    """Yields each pair of Sintel once for each render pass that has one of its images."""
    base = root / "training"
    for scene in _list_subdirectory_names(base / "flow", base / "clean", base / "final"):
        pair_indices = _list_sintel_frame_indices([base / "flow" / scene], extension="flo")
        indices_by_pass = {
            name: _list_sintel_frame_indices([base / name / scene], extension="png") for name in _SINTEL_PASSES
        }
        for image_indices in indices_by_pass.values():
            pair_indices |= {index for index in image_indices if index + 1 in image_indices}
        for index in sorted(pair_indices):
            render_passes = [name for name in _SINTEL_PASSES if {index, index + 1} & indices_by_pass[name]]
            for render_pass in render_passes or ["clean"]:
                yield _locate_sintel_pair(base, render_pass=render_pass, scene=scene, frame_index=index)


def find_middlebury_pairs(root: Path) -> Iterator[PairFiles]:
    """Yields the pairs of Middlebury that have public ground truth."""
    for scene in _list_subdirectory_names(root / "other-gt-flow"):
        yield PairFiles(
            name=scene,
            scene=scene,
            frame_id=scene,
            image1_path=root / "other-data" / scene / "frame10.png",
            image2_path=root / "other-data" / scene / "frame11.png",
            flow_path=find_existing_file(root / "other-gt-flow" / scene / "flow10.flo"),
        )


def _read_chairs_splits(data_directory: Path, pair_ids: list[str]) -> dict[str, str]:
    """Reads the split of each pair from the official split file. The result is empty if there is no such file."""
    directories = [data_directory, data_directory.parent]
    if data_directory.parent.resolve().name == _CHAIRS_RELEASE_DIRECTORY:  # the file is not part of that archive
        directories.append(data_directory.parent / "..")
    path = find_existing_file(*(directory / _CHAIRS_SPLIT_FILE for directory in directories))
    if path is None:
        return {}
    labels_by_line = dict(enumerate(read_text(path).split(), start=1))
    splits = {}
    for pair_id in pair_ids:
        line_number = int(pair_id)
        if labels_by_line.get(line_number) not in _CHAIRS_SPLITS_BY_LABEL:
            raise InputError(f"{path}: expected 1 (train) or 2 (validation) on line {line_number}, for pair {pair_id}")
        splits[pair_id] = _CHAIRS_SPLITS_BY_LABEL[labels_by_line[line_number]]
    return splits


def find_chairs_pairs(root: Path, *, validation_only: bool = False) -> Iterator[PairFiles]:
    """Yields the pairs of FlyingChairs. `validation_only` has no effect on a copy without official validation pairs."""
    for directory in (root / "data", root / _CHAIRS_RELEASE_DIRECTORY / "data"):
        pair_ids = _list_file_ids([directory], r"(\d+)_(?:img[12]\.ppm|flow\.flo)")
        splits = _read_chairs_splits(directory, pair_ids)
        if validation_only:
            pair_ids = [pair_id for pair_id in pair_ids if splits.get(pair_id) == "validation"] or pair_ids
        for pair_id in pair_ids:
            yield PairFiles(
                name=pair_id,
                scene=pair_id,
                frame_id=pair_id,
                image1_path=directory / f"{pair_id}_img1.ppm",
                image2_path=directory / f"{pair_id}_img2.ppm",
                flow_path=find_existing_file(directory / f"{pair_id}_flow.flo"),
                split=splits.get(pair_id),
            )


def find_things_pairs(root: Path, *, splits: tuple[str, ...]) -> Iterator[PairFiles]:
    """Yields the first existing of `splits` of FlyingThings3D: both passes, both cameras and both time directions."""
    split = next((name for name in splits if (root / "optical_flow" / name).is_dir()), splits[0])
    render_passes = [name for name in _THINGS_PASSES if (root / name / split).is_dir()]
    for flow_path in sorted((root / "optical_flow" / split).glob("*/*/into_*/*/OpticalFlowInto*_[LR].pfm")):
        subset, sequence, direction, camera = flow_path.parts[-5:-1]
        scene = f"{split}/{subset}/{sequence}"
        frame_step = 1 if direction == "into_future" else -1
        frame_id1 = flow_path.stem.split("_")[1]
        frame_id2 = f"{int(frame_id1) + frame_step:04d}"
        frame2_paths = [
            flow_path.with_name(flow_path.name.replace(frame_id1, frame_id2)),
            *(root / render_pass / scene / camera / f"{frame_id2}.png" for render_pass in render_passes),
        ]
        if not any(path.exists() for path in frame2_paths):
            continue  # the first and last frames have ground truth that points out of the sequence
        for render_pass in render_passes:
            image_directory = root / render_pass / scene / camera
            yield PairFiles(
                name=f"{render_pass}/{scene}/{direction}/{camera}/{frame_id1}",
                scene=scene,
                frame_id=frame_id1,
                image1_path=image_directory / f"{frame_id1}.png",
                image2_path=image_directory / f"{frame_id2}.png",
                flow_path=flow_path,
            )


def _find_scene_starts(linked_indices: set[int]) -> dict[int, int]:
    """Maps frame indices to the first of their scene. Frame i + 1 continues a scene if i is in `linked_indices`."""
    scene_starts: dict[int, int] = {}
    for index in sorted(linked_indices):
        scene_starts.setdefault(index, index)
        scene_starts[index + 1] = scene_starts[index]
    return scene_starts


def find_things_subset_pairs(root: Path, *, splits: tuple[str, ...]) -> Iterator[PairFiles]:
    """Yields the first existing of `splits` of the FlyingThings3D subset.

    Its frame indices run through all scenes, so a scene ends where no flow file links a frame to the next.
    """
    split = next((name for name in splits if (root / name / "flow").is_dir()), splits[0])
    base = root / split
    flow_keys = []
    for camera, direction in itertools.product(_STEREO_CAMERAS, _THINGS_FRAME_STEPS):
        frame_ids = _list_file_ids([base / "flow" / camera / direction], r"(\d{7})\.flo")
        flow_keys += [(int(frame_id), camera, direction) for frame_id in frame_ids]
    linked_indices = {min(index, index + _THINGS_FRAME_STEPS[direction]) for index, _, direction in flow_keys}
    scene_starts = _find_scene_starts(linked_indices)
    for index, camera, direction in sorted(flow_keys):
        frame_id = f"{index:07d}"
        image_directory = base / "image_clean" / camera
        yield PairFiles(
            name=f"{split}/{camera}/{direction}/{frame_id}",
            scene=f"{split}/{scene_starts[index]:07d}",
            frame_id=frame_id,
            image1_path=image_directory / f"{frame_id}.png",
            image2_path=image_directory / f"{index + _THINGS_FRAME_STEPS[direction]:07d}.png",
            flow_path=base / "flow" / camera / direction / f"{frame_id}.flo",
            occlusion_mask_path=find_existing_file(base / "flow_occlusions" / camera / direction / f"{frame_id}.png"),
        )


def find_spring_pairs(root: Path) -> Iterator[PairFiles]:
    """Yields the pairs of Spring, for both cameras and both time directions."""
    base = root / "train"
    scenes = _list_subdirectory_names(base)
    for scene, camera, direction in itertools.product(scenes, _STEREO_CAMERAS, _SPRING_FRAME_STEPS):
        flow_prefix = f"flow_{direction}_{camera}"
        flow_directory = base / scene / flow_prefix
        image_directory = base / scene / f"frame_{camera}"
        for frame_id in _list_file_ids([flow_directory], rf"{flow_prefix}_(\d{{4}})\.flo5"):
            frame_index2 = int(frame_id) + _SPRING_FRAME_STEPS[direction]
            yield PairFiles(
                name=f"{scene}/{flow_prefix}/{flow_prefix}_{frame_id}",
                scene=scene,
                frame_id=frame_id,
                image1_path=image_directory / f"frame_{camera}_{frame_id}.png",
                image2_path=image_directory / f"frame_{camera}_{frame_index2:04d}.png",
                flow_path=flow_directory / f"{flow_prefix}_{frame_id}.flo5",
                read_flow_fn=ground_truth_files.read_spring_flow,
            )


def _locate_tartanair_pair(flow_directory: Path, *, scene: str, pair_id: str) -> PairFiles:
    """Locates the files of `pair_id`, such as 000008_000009. Of several flow formats, .npz is the most precise.

    TartanAir's flow is computed from depth and camera motion, so it is wrong on moving objects. Its masks give those
    the same codes as occluded and out-of-frame pixels, so no masked pixel has ground truth.
    """
    camera = flow_directory.name.removeprefix("flow").removeprefix("_") or "left"
    image_directory = flow_directory.parent / f"image_{camera}"
    frame_id1, frame_id2 = pair_id.split("_")
    pair = PairFiles(
        name=f"{scene}/{flow_directory.name}/{pair_id}",
        scene=scene,
        frame_id=pair_id,
        image1_path=image_directory / f"{frame_id1}_{camera}.png",
        image2_path=image_directory / f"{frame_id2}_{camera}.png",
        read_mask_fn=ground_truth_files.read_tartanair_mask,
    )
    npz_paths = [flow_directory / f"{pair_id}_{camera}_flow.npz", flow_directory / f"{pair_id}_flow.npz"]
    if npz_path := find_existing_file(*npz_paths):
        return dataclasses.replace(pair, visible_flow_path=npz_path, read_flow_fn=ground_truth_files.read_tartanair_npz)
    if png_path := find_existing_file(flow_directory / f"{pair_id}_flow.png"):
        return dataclasses.replace(pair, visible_flow_path=png_path, invalid_mask_path=png_path)
    npy_path = find_existing_file(flow_directory / f"{pair_id}_flow.npy")
    if mask_path := find_existing_file(flow_directory / f"{pair_id}_mask.npy"):
        return dataclasses.replace(pair, visible_flow_path=npy_path, invalid_mask_path=mask_path)
    return dataclasses.replace(pair, flow_path=npy_path)


def _find_tartanair_trajectory_pairs(directory: Path, *, scene: str) -> Iterator[PairFiles]:
    for flow_directory in sorted(directory.glob("flow*")):  # `flow` in version 1, and `flow_CAMERA` in version 2
        for pair_id in _list_file_ids([flow_directory], r"(\d{6}_\d{6})_(?:flow\.png|flow\.npy|\w*flow\.npz)"):
            yield _locate_tartanair_pair(flow_directory, scene=scene, pair_id=pair_id)


def find_tartanair_pairs(root: Path) -> Iterator[PairFiles]:
    """Yields the pairs of TartanAir. `root` is the dataset, or one environment, difficulty or trajectory of it."""
    yield from _find_tartanair_trajectory_pairs(root, scene=root.resolve().name)
    for depth in range(_TARTANAIR_DIRECTORY_DEPTH):
        for directory in sorted(root.glob("[!.]*/" * depth + "P[0-9]*")):
            yield from _find_tartanair_trajectory_pairs(directory, scene=directory.relative_to(root).as_posix())


def find_hd1k_pairs(root: Path) -> Iterator[PairFiles]:
    """Yields the pairs of HD1K."""
    image_directory = root / "hd1k_input" / "image_2"
    flow_directory = root / "hd1k_flow_gt" / "flow_occ"
    for stem in _list_file_ids([flow_directory], r"(\d+_\d{4})\.png"):
        scene, frame_id = stem.split("_")
        name2 = f"{scene}_{int(frame_id) + 1:04d}.png"
        if not ((image_directory / name2).exists() or (flow_directory / name2).exists()):
            continue  # the last frame of a sequence also has a flow file
        yield PairFiles(
            name=stem,
            scene=scene,
            frame_id=frame_id,
            image1_path=image_directory / f"{stem}.png",
            image2_path=image_directory / name2,
            flow_path=flow_directory / f"{stem}.png",
        )


def list_kitti_test_pairs(root: Path, cameras: tuple[str, ...], *, pair_count: int) -> dict[str, tuple[Path, Path]]:
    """Returns the image paths of each pair of a KITTI test set, by the file name of its result in a submission."""
    camera_directories = [root / "testing" / camera for camera in cameras]
    directory = next(filter(Path.is_dir, camera_directories), camera_directories[0])
    return {
        f"{index:06d}_10.png": (directory / f"{index:06d}_10.png", directory / f"{index:06d}_11.png")
        for index in range(pair_count)
    }


def list_sintel_test_pairs(root: Path) -> dict[str, tuple[Path, Path]]:
    """Returns the image paths of each pair of Sintel's test set, by the file name of its result in a submission.

    A scene or frame that exists in either render pass is listed for both.
    """
    pass_directories = [root / "test" / render_pass for render_pass in _SINTEL_PASSES]
    pairs = {}
    for scene in _list_subdirectory_names(*pass_directories):
        scene_directories = [directory / scene for directory in pass_directories]
        last_index = max(_list_sintel_frame_indices(scene_directories, extension="png"), default=0)
        for directory, index in itertools.product(pass_directories, range(1, last_index)):
            image1_path = directory / scene / f"frame_{index:04d}.png"
            image2_path = directory / scene / f"frame_{index + 1:04d}.png"
            pairs[f"{directory.name}/{scene}/frame{index:04d}.flo"] = (image1_path, image2_path)
    return pairs
