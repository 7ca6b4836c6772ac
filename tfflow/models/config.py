"""Constants and helpers for the configs of all architectures. Importing this module does not import TensorFlow."""

from typing import Any

SIZE_MULTIPLE = 32  # The networks take heights and widths that are multiples of this many pixels.
# In pairs. Periodic cold starts let a run that resumes at any frame reproduce the flow of an uninterrupted run.
COLD_START_INTERVAL = 32

Offsets = tuple[tuple[int, int], ...]


def _convert_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_convert_value(item) for item in value)
    return value


def convert_lists_to_tuples(values: dict[str, Any]) -> dict[str, Any]:
    """Converts the nested lists of decoded JSON to tuples, so that a frozen config is hashable."""
    return {name: _convert_value(value) for name, value in values.items()}


def make_ring_offsets(*, axial: int, diagonal: int = 0) -> Offsets:
    """Makes offsets (dx, dy) in a ring around a pixel.

    Args:
        axial: The length of the four offsets along the axes.
        diagonal: The |dx| and |dy| of the four diagonal offsets, which are omitted if it is 0.

    Returns:
        The axial offsets, followed by the diagonal ones.
    """
    axial_offsets = ((axial, 0), (0, axial), (-axial, 0), (0, -axial))
    if diagonal == 0:
        return axial_offsets
    return axial_offsets + tuple((dx, dy) for dx in (-diagonal, diagonal) for dy in (-diagonal, diagonal))
