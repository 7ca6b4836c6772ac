"""The parameters of the paper's pipeline for KITTI and for Sintel. Importing this module needs no TensorFlow."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperPreset:
    """The parameters of PatchMatch, the region filter and the variational refinement.

    Attributes:
        initial_radius: The largest (|dx|, |dy|) of PatchMatch's random initial vectors, in px.
        search_radius: The radius of the first step of its random search, in px.
        min_region_area: The area of the smallest connected region of matches that is kept, in pixels.
        warp_count: The number of warps of the variational refinement.
    """

    initial_radius: tuple[int, int]
    search_radius: int
    min_region_area: int
    warp_count: int


PAPER_PRESETS = {
    "paper": PaperPreset(initial_radius=(500, 10), search_radius=5, min_region_area=10_000, warp_count=2),
    "paper_sintel": PaperPreset(initial_radius=(10, 10), search_radius=20, min_region_area=400, warp_count=5),
}
