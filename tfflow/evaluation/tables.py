"""Tables that are readable both in a terminal and as Markdown."""

from collections.abc import Mapping, Sequence


def format_markdown_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Formats `rows` as a table with aligned columns. The keys of the first row are the column names."""
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    header = {name: name for name in widths}
    separator = {name: "-" * width for name, width in widths.items()}
    lines = []
    for row in (header, separator, *rows):
        cells = [row[name].ljust(width) for name, width in widths.items()]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
