"""Frames with known motion, and miniature datasets in the official layouts."""

import functools
from pathlib import Path

import cv2
import numpy as np

from tfflow import write_flow
from tfflow.io.images import write_image

SHIFT = (7, -3)  # (u, v) in px
HEIGHT = 64
WIDTH = 96
_OCCLUDED_COLUMN_COUNT = 20


def make_texture(height, width, *, seed=0):
    """Makes a uint8 RGB image [height, width, 3] from three octaves of noise."""
    rng = np.random.default_rng(seed)
    octaves = [rng.normal(size=(height // period + 2, width // period + 2, 3)) for period in (2, 5, 13)]
    noise = sum(cv2.resize(octave, (width, height), interpolation=cv2.INTER_CUBIC) for octave in octaves)
    return np.clip(128 + 30 * noise, 0, 255).astype(np.uint8)


def make_translating_frames(count, height=HEIGHT, width=WIDTH, *, shift=SHIFT, seed=0):
    """Makes `count` uint8 RGB frames whose content moves by `shift`, (u, v) in px, from each frame to the next."""
    dx, dy = shift
    margin = count * max(abs(dx), abs(dy))
    canvas = make_texture(height + 2 * margin, width + 2 * margin, seed=seed)
    corners = [(margin - index * dx, margin - index * dy) for index in range(count)]
    return [canvas[y : y + height, x : x + width].copy() for x, y in corners]


def make_shifted_pair(height=HEIGHT, width=WIDTH, *, shift=SHIFT, seed=0):
    return make_translating_frames(2, height, width, shift=shift, seed=seed)


def make_two_shots(frames_per_shot=3):
    """Makes the frames of a translating texture, followed by those of a darker one that moves the opposite way."""
    shot1 = make_translating_frames(frames_per_shot)
    shot2 = make_translating_frames(frames_per_shot, shift=(-2, 1), seed=1)
    return shot1 + [frame // 2 for frame in shot2]


def make_constant_flow(vector=SHIFT, height=HEIGHT, width=WIDTH):
    return np.full((height, width, 2), vector, np.float32)


def compute_epe(flow, ground_truth=SHIFT):
    """Computes the endpoint error [...] of `flow` [..., 2], in px."""
    return np.linalg.norm(flow - np.asarray(ground_truth), axis=-1)


def is_same_flow(flow, expected):
    """Checks that two flows agree within the tolerance that holds between XLA, graph and exported execution."""
    return flow.shape == expected.shape and (compute_epe(flow, expected) < 0.05).mean() >= 0.995


def read_peak_memory_bytes():
    """Reads the peak resident memory of this process on Linux. `resource` would include that of its parent."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def format_flags(values_by_name):
    return [f"--{name}={value}" for name, value in values_by_name.items()]


def compute_max_weight_change(path1, path2):
    """Computes the maximum absolute difference between the weights in two .npz files."""
    arrays1 = np.load(path1)
    arrays2 = np.load(path2)
    assert set(arrays1) == set(arrays2)
    weight_names = [name for name in arrays1 if name != "spec"]
    return max(np.abs(arrays1[name] - arrays2[name]).max() for name in weight_names)


def write_pair(image1_path, image2_path, flow_path=None, *, seed=0, **options):
    """Writes a shifted pair, and its flow if `flow_path` is set. `options` are passed to `make_shifted_pair`."""
    image1, image2 = make_shifted_pair(seed=seed, **options)
    write_image(image1_path, image1)
    write_image(image2_path, image2)
    if flow_path:
        write_flow(flow_path, make_constant_flow(SHIFT, *image1.shape[:2]))


def _make_occlusion_mask():
    return np.broadcast_to(np.arange(WIDTH) < _OCCLUDED_COLUMN_COUNT, (HEIGHT, WIDTH))


def write_kitti(root, *, camera="image_2", pair_count=3):
    """Writes KITTI's training layout. The left 20 columns are occluded."""
    training = root / "training"
    for index in range(pair_count):
        name1 = f"{index:06d}_10.png"
        name2 = f"{index:06d}_11.png"
        write_pair(training / camera / name1, training / camera / name2, training / "flow_occ" / name1, seed=index)
        write_flow(training / "flow_noc" / name1, make_constant_flow(), ~_make_occlusion_mask())
    return root


def write_sintel(root, *, scenes=("alley", "cave"), frame_count=3):
    """Writes Sintel's training layout. The left 20 columns are occluded, and the bottom 10 rows are invalid."""
    training = root / "training"
    invalid_mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    invalid_mask[-10:] = 255
    for seed, scene in enumerate(scenes):
        for frame_number, frame in enumerate(make_translating_frames(frame_count, seed=seed), start=1):
            stem = f"{scene}/frame_{frame_number:04d}"
            for render_pass in ("clean", "final"):
                write_image(training / render_pass / f"{stem}.png", frame)
            if frame_number < frame_count:
                write_flow(training / "flow" / f"{stem}.flo", make_constant_flow())
                write_image(training / "occlusions" / f"{stem}.png", _make_occlusion_mask().astype(np.uint8))
                write_image(training / "invalid" / f"{stem}.png", invalid_mask)
    return root


def write_kitti_stereo(root):
    training = root / "training"
    for index in range(3):
        name = f"{index:06d}_10.png"
        write_pair(training / "image_2" / name, training / "image_3" / name, seed=index, shift=(-7, 0))
        write_image(training / "disp_noc_0" / name, np.full((HEIGHT, WIDTH), 7 * 256, np.uint16))
    return root


def write_middlebury(root):
    for seed, scene in enumerate(("Grove", "Urban")):
        image_directory = root / "other-data" / scene
        flow_path = root / "other-gt-flow" / scene / "flow10.flo"
        write_pair(image_directory / "frame10.png", image_directory / "frame11.png", flow_path, seed=seed)
    return root


def write_chairs(root):
    for number in (1, 2):
        prefix = root / "data" / f"{number:05d}"
        write_pair(f"{prefix}_img1.ppm", f"{prefix}_img2.ppm", f"{prefix}_flow.flo", seed=number)
    return root


def write_things(root):
    """Writes two sequences of two frames. Each has a forward and a backward pair."""
    for seed, scene in enumerate(("TRAIN/A/0000", "TRAIN/B/0001")):
        image_directory = root / "frames_cleanpass" / scene / "left"
        write_pair(image_directory / "0006.png", image_directory / "0007.png", seed=seed)
        for direction, sign in (("Future", 1), ("Past", -1)):
            flow_directory = root / "optical_flow" / scene / f"into_{direction.lower()}" / "left"
            for stem in ("0006", "0007"):
                write_flow(flow_directory / f"OpticalFlowInto{direction}_{stem}_L.pfm", sign * make_constant_flow())
    return root


def write_things_subset(root):
    """Writes two scenes of two frames. Only the first forward pair has an occlusion mask."""
    train = root / "train"
    for index in (0, 2):
        stem1 = f"{index:07d}"
        stem2 = f"{index + 1:07d}"
        write_pair(train / f"image_clean/left/{stem1}.png", train / f"image_clean/left/{stem2}.png", seed=index)
        write_flow(train / f"flow/left/into_future/{stem1}.flo", make_constant_flow())
        write_flow(train / f"flow/left/into_past/{stem2}.flo", -make_constant_flow())
    write_image(train / "flow_occlusions/left/into_future/0000000.png", np.uint8(_make_occlusion_mask()) * 255)
    return root


def write_spring(root):
    """Writes one scene. Its ground truth has twice the resolution, zeros in odd rows and one invalid pixel."""
    scene = root / "train/0001"
    flow = make_constant_flow(height=2 * HEIGHT, width=2 * WIDTH)
    flow[1::2] = 0
    flow[:2, :2] = np.nan
    write_pair(scene / "frame_right/frame_right_0001.png", scene / "frame_right/frame_right_0002.png")
    write_flow(scene / "flow_FW_right/flow_FW_right_0001.flo5", flow)
    write_flow(scene / "flow_BW_right/flow_BW_right_0002.flo5", -flow)
    return root


def write_tartanair(root):
    """Writes a trajectory in each format: .npy, .png and .npz. The left 20 columns are masked, and have wrong flow."""
    mask_codes = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask_codes[:, :_OCCLUDED_COLUMN_COUNT] = np.resize([1, 10, 100], _OCCLUDED_COLUMN_COUNT)
    flow = make_constant_flow()
    flow[:, :_OCCLUDED_COLUMN_COUNT] = (-30, 12)

    trajectory = root / "office/Easy/P000"
    write_pair(trajectory / "image_left/000008_left.png", trajectory / "image_left/000009_left.png")
    write_flow(trajectory / "flow/000008_000009_flow.npy", flow)
    np.save(trajectory / "flow/000008_000009_mask.npy", mask_codes)

    for name in ("P001", "P002"):
        image_directory = root / f"Office/Data_easy/{name}/image_lcam_front"
        write_pair(image_directory / "000000_lcam_front.png", image_directory / "000001_lcam_front.png")
    packed = np.dstack([mask_codes, 64 * flow[..., ::-1] + 2**15])
    write_image(root / "Office/Data_easy/P001/flow_lcam_front/000000_000001_flow.png", packed.astype(np.uint16))

    npz_path = root / "Office/Data_easy/P002/flow_lcam_front/000000_000001_lcam_front_flow.npz"
    npz_path.parent.mkdir()
    channels_first = flow.transpose(2, 0, 1)[None]
    np.savez(npz_path, flow_fwd=channels_first, flow_bwd=-channels_first, covisible_mask_fwd=mask_codes[None] == 0)
    return root


def write_hd1k(root):
    image_directory = root / "hd1k_input/image_2"
    for scene_index in range(2):
        name1 = f"{scene_index:06d}_0000.png"
        name2 = f"{scene_index:06d}_0001.png"
        write_pair(image_directory / name1, image_directory / name2, seed=scene_index)
        for name in (name1, name2):
            write_flow(root / "hd1k_flow_gt/flow_occ" / name, make_constant_flow())
    return root


def write_pairs_csv(root):
    """Writes two pairs and a CSV file that lists them. Returns the path of that file."""
    lines = ["first,second,flow\n"]
    for index in range(2):
        relative_paths = [f"take {index}/{name}" for name in ("ä.png", "b.png", "f.flo")]
        write_pair(*(root / path for path in relative_paths), seed=index)
        lines.append(",".join(relative_paths) + "\n")
    csv_path = root / "pairs.csv"
    csv_path.write_text("".join(lines), "utf-8")
    return csv_path


# By dataset name: the function that writes the layout, and its number of pairs.
LAYOUTS = {
    "kitti2012": (functools.partial(write_kitti, camera="image_0"), 3),
    "kitti2015": (write_kitti, 3),
    "kitti2015_stereo": (write_kitti_stereo, 3),
    "sintel": (write_sintel, 8),
    "middlebury": (write_middlebury, 2),
    "chairs": (write_chairs, 2),
    "things": (write_things, 4),
    "things_subset": (write_things_subset, 4),
    "spring": (write_spring, 2),
    "tartanair": (write_tartanair, 3),
    "hd1k": (write_hd1k, 2),
    "pairs": (write_pairs_csv, 2),
}
