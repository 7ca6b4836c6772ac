"""Formats and prints the messages that several commands share."""

import sys

_MAX_LISTED_SKIPPED_PAIRS = 10


def print_notice(text: str) -> None:
    """Prints `text` to stderr, so that stdout contains only results."""
    print(text, file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    """Formats a count with its singular or plural noun, as in "1 pair" and "1,200 pairs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def truncate_list(items: list[str], *, max_count: int, hint: str = "") -> list[str]:
    """Keeps the first `max_count` items, and replaces any others with "and N more" followed by `hint`."""
    if len(items) <= max_count:
        return items
    return [*items[:max_count], f"and {len(items) - max_count:,} more{hint}"]


def print_skipped_pairs(reasons: list[str]) -> None:
    """Prints the number of skipped pairs, if there are any, and the first few reasons."""
    if reasons:
        heading = f"skipped {format_count(len(reasons), 'pair')}:"
        print_notice("\n  ".join([heading, *truncate_list(reasons, max_count=_MAX_LISTED_SKIPPED_PAIRS)]))


def print_written_outputs(*outputs: object) -> None:
    """Prints one line that names the outputs, omitting those that are None or empty."""
    names = [str(output) for output in outputs if output]
    if names:
        print("wrote", ", ".join(names))
