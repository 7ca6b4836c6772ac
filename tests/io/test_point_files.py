"""Reading of point tables."""

import pytest
from numpy.testing import assert_array_equal

from tfflow.core.errors import InputError
from tfflow.io.point_files import read_points


@pytest.mark.parametrize(
    "text",
    [
        "10,40\n30.25,30.5",
        "\ufeffx,y\r\n10,40\r\n30.25,30.5\r\n\r\n",
        "\ufeff10;40\r\n30,25;30,5\r\n;\r\n",
        '"Y","X"\n"40","10"\n"30,5","30,25"\n',
        " \tArea\tX\tY\n1\t7\t10\t40\n2\t7\t30.25\t30.5\n",
        " ,x,y,label\n0,10,40,left eye\n1,30.25,30.5,nose; tip\n",
        "# x y\n1.0e+01  4.0e+01\n3.025e+01 3.05e+01\n",
        "# y,x\n40 10\n30.5 30.25\n",
        "column, row\n10, 40\n30.25, 30.5\n",
        "Row,Col\n40,10\n30.5,30.25\n",
        "y (px),x (px)\n40,10\n30.5,30.25\n",
        "y [px] x [px]\n40 10\n30.5 30.25\n",
        "POSITION_Y,POSITION_X\n40,10\n30.5,30.25\n",
        "x_error,y,x\n1,40,10\n1,30.5,30.25\n",
        "index,axis-0,axis-1\n0,40,10\n1,30.5,30.25\n",
        "sep=;\nMarkers, run 3;;\n;;\nfps;30;\nid;Y;X\n;px;px\n1;40;10\n2;30,5;30,25\n",
        "Experiment 3\n\n10,40\n30.25,30.5\n",
        "# the x and y of 2 or 3 markers\ny,x\n40,10\n# second\n30.5,30.25\n",
    ],
)
def test_read_points_accepts_dialect(tmp_path, text):
    (tmp_path / "points.csv").write_bytes(text.encode())
    assert_array_equal(read_points(tmp_path / "points.csv"), [[10, 40], [30.25, 30.5]], strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no points"),
        ("x,y\n", "has no points"),
        ("0,10,40\n", "line 1: expected two numbers"),
        ("1O,40\n3,4\n", "line 1: expected two numbers"),
        ("nan,nan\n3,4\n", "line 1: expected two numbers"),
        ("1,2\nthree,four\n", "line 2: expected two numbers"),
        ("x,y\n\n1,2\n3,\n", "line 4: expected 2 cells with numbers in the columns x and y, got '3,'"),
        ("x,y\n10,5,40,25\n", "line 2: expected 2 cells"),
        ("x1,y1,x2,y2\n1,2,3,4\n", "line 2: expected two numbers"),
        ("id,X\n1,2\n", "line 1: expected one column x and one column y"),
        ("id,x,y\n1,2,3\nMean,2,3\n", "line 3: is a summary"),
        pytest.param("a" * 200_000, "is not a CSV file", id="long-line"),
    ],
)
def test_read_points_rejects_invalid_file(tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_points(tmp_path / "points.csv")
