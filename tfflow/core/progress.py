"""Progress bars."""

import sys
from collections.abc import Iterable

import tqdm

_TERMINAL_REFRESH_SECONDS = 0.1
_TRANSIENT_DELAY_SECONDS = 1
_LOG_REFRESH_SECONDS = 10
_LOG_DELAY_SECONDS = 3


def track_progress[T](
    items: Iterable[T], *, label: str, total: int | None, initial: int = 0, unit: str = "pair", transient: bool = False
) -> tqdm.tqdm[T]:
    """Wraps `items` in a progress bar on standard error.

    If standard error is not a terminal, the bar is refreshed rarely, and a short job shows none.

    Args:
        items: The iterable to track.
        label: The text in front of the bar.
        total: The item count including `initial`, or None if it is unknown.
        initial: The number of items that are already complete.
        unit: The name of one item.
        transient: Whether the bar tracks a subtask. It then appears only if the subtask is slow, and is erased
            afterward.

    Returns:
        An iterable over `items`.
    """
    if sys.stderr.isatty():
        delay_seconds = _TRANSIENT_DELAY_SECONDS if transient else 0
        refresh_seconds = _TERMINAL_REFRESH_SECONDS
    else:
        delay_seconds = _LOG_DELAY_SECONDS
        refresh_seconds = _LOG_REFRESH_SECONDS
    return tqdm.tqdm(
        items,
        desc=label,
        total=total,
        leave=not transient,
        initial=initial,
        unit=unit,
        delay=delay_seconds,
        mininterval=refresh_seconds,
    )
