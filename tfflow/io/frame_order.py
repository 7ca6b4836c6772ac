"""The temporal order of image files, from the numbers in their names."""

import itertools
import re
from decimal import Decimal
from pathlib import Path

from tfflow.core.errors import InputError

_UNSIGNED_DECIMAL = r"\d+(?:[.,]\d+(?![.,]?\d))?(?:e[-+]\d{1,3}(?!\d))?"
_OPTIONAL_MINUS = r"(?:(?<![^_=])-)?"  # Only where it cannot be a hyphen: at the start, or after "_" or "=".
_INTEGER_PATTERN = re.compile(rf"({_OPTIONAL_MINUS}\d+)")
_DECIMAL_PATTERN = re.compile(f"({_OPTIONAL_MINUS}{_UNSIGNED_DECIMAL})")
_SIGNED_DECIMAL_PATTERN = re.compile(f"(-?{_UNSIGNED_DECIMAL})")
_VERSION_PATTERN = re.compile(r"v\d+\.\d|\d[.,]\d+0(?![.,]?\d)")  # Such as v1.2, or 1.10 with its trailing zero.

_MAX_COUNTER_STEP = 10  # In a directory from which some frames were removed.
_MAX_STEP_RATIO = Decimal("1.5")  # Between the largest and the smallest step of evenly spaced decimals.

type _SortKey = tuple[str | Decimal, ...]  # Text and numbers alternate, starting and ending with text.
type _PathsByKey = dict[_SortKey, Path]


def _make_sort_key(path: Path, number_pattern: re.Pattern[str]) -> _SortKey:
    tokens = number_pattern.split(path.stem.casefold())
    return tuple(Decimal(token.replace(",", ".")) if index % 2 else token for index, token in enumerate(tokens))


def sort_naturally(paths: list[Path]) -> list[Path]:
    """Sorts paths by file name, ignoring case, so that 2.png precedes 10.png."""
    return sorted(paths, key=lambda path: (_make_sort_key(path, _INTEGER_PATTERN), path.name))


def _index_by_sort_key(paths: list[Path], number_pattern: re.Pattern[str]) -> _PathsByKey:
    return {_make_sort_key(path, number_pattern): path for path in paths}


def _sort_by_key(paths_by_key: _PathsByKey) -> list[Path]:
    return [paths_by_key[key] for key in sorted(paths_by_key)]


def _count_name_templates(paths_by_key: _PathsByKey) -> int:
    """Counts the names that remain distinct without their numbers."""
    return len({key[::2] for key in paths_by_key})


def _compute_steps(paths_by_key: _PathsByKey) -> list[Decimal]:
    """Computes the increments of the last number between consecutive keys that agree in everything before it."""
    steps = []
    for key, next_key in itertools.pairwise(sorted(paths_by_key)):
        if len(key) > 1 and key[:-2] == next_key[:-2]:
            steps.append(Decimal(next_key[-2]) - Decimal(key[-2]))
    return steps


def _has_decimal_numbering(by_decimal: _PathsByKey, by_integer: _PathsByKey) -> bool:
    """Checks whether names such as 0.25 and 0.5 are evenly spaced as decimals, or too far apart to be counters."""
    decimal_steps = _compute_steps(by_decimal)
    if len(decimal_steps) > 1 and max(decimal_steps) <= min(decimal_steps) * _MAX_STEP_RATIO:
        return True
    has_versions = any(_VERSION_PATTERN.search(path.stem.casefold()) for path in by_decimal.values())
    return not has_versions and max(_compute_steps(by_integer), default=0) > _MAX_COUNTER_STEP


def _resolve_integer_or_decimal_order(by_integer: _PathsByKey, by_decimal: _PathsByKey) -> list[Path]:
    """Sorts names that parse equally well as integers and as decimals, and rejects an ambiguous order."""
    integer_order = _sort_by_key(by_integer)
    decimal_order = _sort_by_key(by_decimal)
    if integer_order == decimal_order or _has_decimal_numbering(by_decimal, by_integer):
        return decimal_order
    path1, path2 = next(pair for pair in zip(integer_order, decimal_order, strict=True) if pair[0] != pair[1])
    raise InputError(
        f"{path1.parent}: the order is ambiguous: {path1.name} comes before {path2.name} as a counter, and after it"
        " as a decimal; pad the numbers to equal lengths"
    )


def sort_frame_paths(paths: list[Path]) -> list[Path]:
    """Sorts image files in temporal order.

    Numbers are parsed as integers, decimals or signed decimals, whichever leaves the fewest distinct name templates.

    Raises:
        InputError: If two names denote the same frame, or the order is ambiguous.
    """
    by_integer = _index_by_sort_key(paths, _INTEGER_PATTERN)
    by_decimal = _index_by_sort_key(paths, _DECIMAL_PATTERN)
    by_signed_decimal = _index_by_sort_key(paths, _SIGNED_DECIMAL_PATTERN)
    if len(by_integer) < len(paths) and len(by_signed_decimal) < len(paths):
        for path in paths:
            duplicate = by_integer[_make_sort_key(path, _INTEGER_PATTERN)]
            if duplicate != path:
                raise InputError(f"{path}: names the same frame as {duplicate.name}; keep one file for each frame")
    candidates = [mapping for mapping in (by_integer, by_decimal, by_signed_decimal) if len(mapping) == len(paths)]
    best = min(candidates, key=_count_name_templates)
    is_decimal_unique = len(by_decimal) == len(paths)
    if best is by_integer and is_decimal_unique and _count_name_templates(by_decimal) == _count_name_templates(best):
        return _resolve_integer_or_decimal_order(by_integer, by_decimal)
    return _sort_by_key(best)
