"""The CSV dialects and errors of the "pairs" dataset."""

import pytest

import tfflow
from tests import samples
from tfflow.datasets.catalog import list_pairs
from tfflow.datasets.pairs_csv import read_pairs_csv

DIALECT_CONVERTERS = {
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "excel hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "title and blank rows": lambda text: "Recordings, March\n,,\n\n" + text.replace("\n", "\n\n,,\n"),
    "header case and spaces": lambda text: text.replace("first,second,flow", "First,SECOND,Flow ").replace(",", " , "),
    "no header": lambda text: text.split("\n", 1)[1],
    "backslashes": lambda text: text.replace("/", "\\"),
    "quoted": lambda text: "".join('"' + line.replace(",", '", "') + '"\n' for line in text.splitlines()),
    "reversed and extra columns": lambda text: "".join(
        ",".join(["x", *line.split(",")[::-1], "\n"]) for line in text.splitlines()
    ),
}


def write_csv_with_notes(directory, notes, *, delimiter=","):
    """Writes a CSV file with one pair for each of `notes`, which go unescaped into a fourth column."""
    rows = [["first", "second", "flow", "note"]]
    rows += [[f"{index}.png", "b.png", "f.flo", note] for index, note in enumerate(notes)]
    path = directory / "pairs.csv"
    path.write_text("\n".join(map(delimiter.join, rows)), "utf-8")
    return path


@pytest.mark.parametrize("dialect", DIALECT_CONVERTERS)
def test_read_pairs_csv_accepts_spreadsheet_dialects(tmp_path, dialect):
    path = samples.write_pairs_csv(tmp_path)
    expected_paths = [pair.paths for pair in list_pairs("pairs", path).pairs]
    path.write_bytes(DIALECT_CONVERTERS[dialect](path.read_text("utf-8")).encode())
    listing = list_pairs("pairs", path)
    assert [pair.paths for pair in listing.pairs] == expected_paths
    assert listing.skipped == []


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(b"first,second,flow\na.png,,c.flo\n", "line 2"), ("first,second,flow\n".encode("utf-16"), "UTF-8")],
    ids=["empty cell", "utf-16"],
)
def test_read_pairs_csv_rejects_malformed_file(tmp_path, content, expected_message):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(tfflow.InputError, match=expected_message):
        list_pairs("pairs", tmp_path / "pairs.csv")


@pytest.mark.parametrize("delimiter", list(",;\t"))
@pytest.mark.parametrize(
    "following_notes",
    [["ok", "ok"], ['5"', "ok"], ['"quoted"', "ok"], ["ok"] * 10_000],
    ids=["end", "inch", "quoted", "long"],
)
def test_read_pairs_csv_rejects_unclosed_quote(tmp_path, following_notes, delimiter):
    path = write_csv_with_notes(tmp_path, ["ok", '"dark', *following_notes], delimiter=delimiter)
    with pytest.raises(tfflow.InputError, match=r"line 3: a quote .* is not closed"):
        list(read_pairs_csv(path))


def test_read_pairs_csv_accepts_line_breaks_and_quotes_in_cells(tmp_path):
    path = write_csv_with_notes(tmp_path, ['"dark,\nsee f.flo"', '5" lens', '"a ""b""" ', 'a;"b'])
    assert [pair.image1_path.name for pair in read_pairs_csv(path)] == ["0.png", "1.png", "2.png", "3.png"]
