"""A contact sheet of the triplets in converted records."""

import cv2
import numpy as np

from tfflow.datasets import records

_PATCH_SIZE = 51  # px
_TILE_PATCH_SIZE = 2 * _PATCH_SIZE  # px, after magnification
_MARGIN = 10  # px
_CAPTION_HEIGHT = 16  # px
_CAPTION_DESCENT = 4  # px below the baseline
_FONT_SCALE = 0.36
_MARKER_RADIUS = 4  # px
_MARKER_COLORS = ((255, 255, 0), (0, 255, 0), (255, 0, 0))  # RGB of the anchor, the positive and the negative
_TEXT_COLOR = (0, 0, 0)
_BACKGROUND = 255
_COLUMN_COUNT = 4
_MAX_ROW_COUNT = 8


def _render_patch(patch: np.ndarray, marker_color: tuple[int, int, int]) -> np.ndarray:
    """Magnifies a float RGB patch in [0, 1], circles its center, and adds a 1 px separator on the right."""
    pixels = np.rint(patch * 255).astype(np.uint8)
    image = cv2.resize(pixels, (_TILE_PATCH_SIZE, _TILE_PATCH_SIZE), interpolation=cv2.INTER_NEAREST)
    center = (_TILE_PATCH_SIZE // 2, _TILE_PATCH_SIZE // 2)
    cv2.circle(image, center, _MARKER_RADIUS, marker_color, thickness=1, lineType=cv2.LINE_AA)
    return np.pad(image, ((0, 0), (0, 1), (0, 0)), constant_values=_BACKGROUND)


def _render_triplet(patches: list[np.ndarray], *, displacement: float) -> np.ndarray:
    """Renders the anchor, the positive and the negative side by side, above their captions."""
    images = [_render_patch(patch, color) for patch, color in zip(patches, _MARKER_COLORS, strict=True)]
    padding = ((_MARGIN, _CAPTION_HEIGHT), (_MARGIN, _MARGIN), (0, 0))
    tile = np.pad(np.hstack(images), padding, constant_values=_BACKGROUND)
    baseline = _MARGIN + _TILE_PATCH_SIZE + _CAPTION_HEIGHT - _CAPTION_DESCENT
    for index, caption in enumerate(("anchor", f"positive, {displacement:.1f} px", "negative")):
        origin = (_MARGIN + index * (_TILE_PATCH_SIZE + 1), baseline)
        cv2.putText(tile, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, _FONT_SCALE, _TEXT_COLOR, lineType=cv2.LINE_AA)
    return tile


def _render_row(record: records.Record) -> np.ndarray:
    """Renders triplets of `record` at evenly spaced ranks, from the smallest displacement to the largest."""
    triplets = record.triplets.numpy()
    displacements = np.linalg.norm(triplets[:, 1] - triplets[:, 0], axis=-1)
    ranks = np.linspace(0, len(triplets) - 1, _COLUMN_COUNT).astype(int)
    triplet_indices = np.argsort(displacements)[ranks]
    selected_record = record._replace(triplets=triplets[triplet_indices])
    patch_batches = [batch.numpy() for batch in records.extract_patches(selected_record, patch_size=_PATCH_SIZE)]
    tiles = []
    for column, triplet_index in enumerate(triplet_indices):
        patches = [batch[column] for batch in patch_batches]
        tiles.append(_render_triplet(patches, displacement=displacements[triplet_index]))
    return np.hstack(tiles)


def render_triplet_sheet(records_directory: str) -> np.ndarray:
    """Renders a uint8 RGB image [H, W, 3] with a row of triplets for each of the first training pairs."""
    with records.report_corrupt_shards([records_directory]):
        first_records = list(records.read_records(records_directory).take(_MAX_ROW_COUNT))
    return np.vstack([_render_row(record) for record in first_records])
