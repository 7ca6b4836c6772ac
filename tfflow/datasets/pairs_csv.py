"""The "pairs" dataset: a CSV file of image and flow paths, in any of the dialects that spreadsheets write."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfflow.core.errors import InputError
from tfflow.datasets.pair_files import PairFiles, find_existing_file
from tfflow.io.files import read_text
from tfflow.io.flow_files import FLOW_SUFFIXES

_COLUMNS = ("first", "second", "flow")
_DELIMITERS = ",;\t|"
_FLOW_SUFFIX_PATTERN = "|".join(map(re.escape, FLOW_SUFFIXES))
_FLOW_CELL_PATTERN = re.compile(rf"({_FLOW_SUFFIX_PATTERN})[\s\"]*([{_DELIMITERS}]|$)", re.IGNORECASE)


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def _has_unclosed_quote(lines: list[str], delimiter: str) -> bool:
    """Checks whether a record of several `lines` results from a stray quote, not from a cell with line breaks."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    pair_lines = [line for line in lines if line.count(delimiter) >= 2 and _FLOW_CELL_PATTERN.search(line)]
    return len(pair_lines) > 1


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(cells[2:])


def _is_header(cells: list[str]) -> bool:
    return set(_COLUMNS) <= {cell.casefold() for cell in cells}


def _parse_rows(path: Path, lines: list[str], delimiter: str) -> list[_Row]:
    """Parses the rows that are neither blank nor comments."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    consumed_line_count = 0
    try:
        for raw_cells in reader:
            record_lines = lines[consumed_line_count : reader.line_num]
            if len(record_lines) > 1 and _has_unclosed_quote(record_lines, delimiter):
                raise csv.Error
            consumed_line_count = reader.line_num
            cells = [cell.strip() for cell in raw_cells]
            if any(cells) and not _is_comment(cells):
                rows.append(_Row(reader.line_num, cells))
    except csv.Error as error:
        line_number = consumed_line_count + 1
        cause = 'a quote (") is not closed' if reader.line_num > line_number else f"is not a CSV row: {error}"
        raise InputError(f"{path}, line {line_number}: {cause}") from None
    return rows


def _select_rows_by_header(path: Path, rows: list[_Row]) -> list[_Row]:
    """Selects the cells in `_COLUMNS` of the rows below the header. The result is empty if there is no header."""
    header_index = next((index for index, row in enumerate(rows) if _is_header(row.cells)), None)
    if header_index is None:
        return []
    header = rows[header_index]
    column_names = [cell.casefold() for cell in header.cells]
    for name in _COLUMNS:
        if column_names.count(name) > 1:
            raise InputError(f"{path}, line {header.line_number}: two columns are named {name}")

    selected_rows = []
    for row in rows[header_index + 1 :]:
        cells_by_column = dict(zip(column_names, row.cells, strict=False))
        cells = [cells_by_column.get(name, "") for name in _COLUMNS]
        if any(cells) and not _is_header(row.cells):
            selected_rows.append(_Row(row.line_number, cells))
    return selected_rows


def _select_rows_by_content(rows: list[_Row]) -> list[_Row]:
    """Selects the non-empty cells of the rows, starting at the first row of three paths that ends in a flow file."""
    compact_rows = [_Row(row.line_number, list(filter(None, row.cells))) for row in rows]
    for index, row in enumerate(compact_rows):
        if len(row.cells) == len(_COLUMNS) and row.cells[-1].lower().endswith(FLOW_SUFFIXES):
            return compact_rows[index:]
    return []


def _read_pair_rows(path: Path) -> list[_Row]:
    """Reads the rows of paths with the first delimiter that gives a header, or else the first that gives a pair."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    candidate_tables = []
    errors = []
    for delimiter in _DELIMITERS:
        try:
            candidate_tables.append(_parse_rows(path, lines, delimiter))
        except InputError as error:  # raised only if no other delimiter fits
            errors.append(error)
    for table in candidate_tables:
        if rows := _select_rows_by_header(path, table):
            return rows
    for table in candidate_tables:
        if rows := _select_rows_by_content(table):
            return rows
    if errors:
        raise errors[0]
    return []


def read_pairs_csv(path: Path) -> Iterator[PairFiles]:
    """Yields the pairs that a CSV file lists. Pairs whose first images share a directory form a scene, in row order."""
    for line_number, cells in _read_pair_rows(path):
        if len(cells) != len(_COLUMNS) or not all(cells):
            raise InputError(f"{path}, line {line_number}: expected three paths (first, second, flow), got {cells}")
        image1_path, image2_path, flow_path = (Path(cell.replace("\\", "/")) for cell in cells)
        yield PairFiles(
            name=flow_path.with_suffix("").as_posix(),
            scene=image1_path.parent.as_posix(),
            frame_id=f"{line_number:09d}",
            image1_path=path.parent / image1_path,
            image2_path=path.parent / image2_path,
            flow_path=find_existing_file(path.parent / flow_path),
        )
