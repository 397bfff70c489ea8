import json
from pathlib import Path

import pytest

from npyolox import InputError
from npyolox.io.output_names import output_stems
from npyolox.io.pairing import pair_names
from npyolox.io.results.readers import read_results

HEADER = "x1,y1,x2,y2,confidence,class_id\n"
BODY = "-1.5,2,1234.5,40.25,0.875,3\n5,6,7,8,0.5,0\n"
ROWS = [[-1.5, 2, 1234.5, 40.25, 0.875, 3], [5, 6, 7, 8, 0.5, 0]]


def read(name, text):
    Path(name).write_bytes(text.encode())
    return {key: rows.tolist() for key, rows in read_results(name).rows.items()}


@pytest.mark.parametrize(
    "text",
    [
        BODY,
        HEADER + BODY,
        "\ufeff" + (HEADER + BODY).replace("\n", "\r\n"),
        "Results of my port, run 3\n\n" + HEADER + ",,,,,\n" + BODY + "\n\n",
        "# " + HEADER + BODY,
        "sep=;\n" + (HEADER + BODY).replace(",", ";"),
        (HEADER + BODY).replace(",", ";").replace(".", ","),
        (HEADER + BODY).replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        (HEADER + BODY).replace(",", "\t"),
        BODY.replace(",", "  "),
        BODY.replace(",", " , "),
        (HEADER + BODY).replace("\n", ",\n"),
        HEADER + BODY.replace("1234.5", '"1,234.5"').replace("0.875", "87.5%"),
        HEADER + BODY.replace("\n", "\n" + HEADER, 1),
        "Class,Score,XMin,YMin,XMax,YMax,note\n3.0,8.75e-1,-1.5,2,1234.5,40.25,a\n0,.5,5,6,7,8,b",
    ],
)
def test_a_table_as_people_save_it(text, here):
    assert read("a.csv", text) == {None: ROWS}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "x,y,w,h,confidence,class_id\n" + BODY, "a corner or the centre"),
        ("a.csv", "a,b,c,d,confidence,class_id\n" + BODY, "no column x1, y1, x2, y2"),
        ("a.csv", HEADER + "1,2,3,4,0.5,person\n", "line 2: class_id is 'person'"),
        ("a.csv", HEADER + BODY + "1,2,3\n", "line 4: expected 6 cells"),
        ("a.csv", "1,5,2,5,3,5,4,5,0,9,1\n", "add a header"),
        ("a.csv", "1,2,3,4,0.9,0.8,1\n", "add a header"),
        ("a.csv", "1,2,3,4,1,0.9\n", "not a whole number"),
        ("a.csv", "n/a,2,3,4,0.9,1\n", "line 1: x1 is 'n/a'"),
        ("a.csv", "Segmentation fault\n", "no table"),
        ("a.json", '[{"image_id": 1, "bbox": [1, 2, 3, 4]}]', "no 'score'"),
        ("a.json", '[{"image_id": 1', "not valid JSON"),
        ("a.json", "", "not valid JSON"),
        ("a.jsonl", '{"version": 2, "detections": []}', "upgrade"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n", "class cx cy w h confidence"),
    ],
)
def test_what_cannot_be_read_is_named(name, text, words, here):
    with pytest.raises(InputError, match=words):
        read(name, text)


def test_an_empty_table_is_no_detections(here):
    assert read("a.csv", "") == read("b.csv", HEADER) == {}


def test_jsonl_version_1(here):
    line = (
        '{"version": 1, "source": "a.jpg", "width": 9, "height": 9, "detections": [{"box": '
        '[5.0, 6.0, 7.0, 8.0], "confidence": 0.5, "class_id": 0, "class_name": "person"}]}\n'
    )
    for text in line, json.dumps([json.loads(line)], indent=2):
        assert read("a.jsonl", text) == {"a.jpg": ROWS[1:]}


def test_names_are_paired_across_machines():
    expected = {
        "/srv/left/a.jpg": "C:\\data\\left\\a.JPG",
        "/srv/right/a.jpg": "right/a.jpg",
        "/srv/b.png": "b",
    }
    assert pair_names([*expected, "/srv/middle/a.jpg", "c.jpg"], expected.values()) == expected
    with pytest.raises(InputError, match="cannot tell which"):
        pair_names(["z/a.jpg"], ["x/a.jpg", "y/a.jpg"])


def test_stems_never_collide():
    paths = ["p/one.jpg", "p/x/a.jpg", "p/y/a.jpg", "p/b.jpg", "p/b.png", "p/B.png", "p/b.jpg.png"]
    stems = ["one", "x/a", "y/a", "b.jpg-2", "b.png", "B.png-2", "b.jpg"]
    assert output_stems(paths) == dict(zip(paths, stems, strict=True))
