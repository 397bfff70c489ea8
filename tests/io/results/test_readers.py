"""Tests that `read_results` reads detections from tables and JSON, and explains bad files."""

import json
from pathlib import Path

import pytest

from npyolox import InputError
from npyolox.io.results import table
from npyolox.io.results.readers import read_results

pytestmark = pytest.mark.usefixtures("working_folder")  # Each test runs in an empty working folder.

HEADER = "x1,y1,x2,y2,confidence,class_id\n"
FIRST_LINE = "-1.5,2,1234.5,40.25,0.875,3\n"
SECOND_LINE = "5,6,7,8,0.5,0\n"
BODY = FIRST_LINE + SECOND_LINE
TABLE = HEADER + BODY
FIRST_ROW = [-1.5, 2, 1234.5, 40.25, 0.875, 3]
SECOND_ROW = [5, 6, 7, 8, 0.5, 0]


def write_and_read(file_name, text):
    """Save the text as a results file, and return the rows that are read back for each image.

    The key is the image's name or id, or None if the file does not name an image.
    """
    Path(file_name).write_bytes(text.encode())
    return {key: rows.tolist() for key, rows in read_results(file_name).rows.items()}


SEMICOLON_TABLE = TABLE.replace(",", ";")
DECIMAL_COMMA_TABLE = SEMICOLON_TABLE.replace(".", ",")
TABLE_VARIANTS = {
    "no header": BODY,
    "header": TABLE,
    "byte order mark and CRLF": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "title and empty lines": "Results of my test, run 3\n\n" + HEADER + ",,,,,\n" + BODY + "\n\n",
    "header as a comment": "# " + TABLE,
    "Excel's separator line": "sep=;\n" + SEMICOLON_TABLE,
    "decimal commas": DECIMAL_COMMA_TABLE,
    "decimal commas and a thousands point": DECIMAL_COMMA_TABLE.replace("1234", "1.234"),
    "tabs": TABLE.replace(",", "\t"),
    "spaces": BODY.replace(",", "  "),
    "spaces around commas": BODY.replace(",", " , "),
    "trailing commas": TABLE.replace("\n", ",\n"),
    "thousands comma and percentage": (
        TABLE.replace("1234.5", '"1,234.5"').replace("0.875", "87.5%")
    ),
    "repeated header": HEADER + FIRST_LINE + HEADER + SECOND_LINE,
    "other column names and order": (
        "Class,Score,XMin,YMin,XMax,YMax,note\n3.0,8.75e-1,-1.5,2,1234.5,40.25,a\n0,.5,5,6,7,8,b"
    ),
}


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_every_variant_of_a_table_gives_the_same_rows(variant):
    assert write_and_read("a.csv", TABLE_VARIANTS[variant]) == {None: [FIRST_ROW, SECOND_ROW]}


@pytest.mark.parametrize("text", ["", HEADER])
def test_an_empty_table_has_no_detections(text):
    assert write_and_read("a.csv", text) == {}


@pytest.mark.parametrize(
    ("file_name", "text", "expected_message"),
    [
        ("a.csv", "x,y,w,h,confidence,class_id\n" + BODY, "a corner or the centre"),
        ("a.csv", "a,b,c,d,confidence,class_id\n" + BODY, "no column x1, y1, x2, y2"),
        ("a.csv", HEADER + "1,2,3,4,0.5,person\n", "line 2: class_id is 'person'"),
        ("a.csv", TABLE + "1,2,3\n", "line 4: expected 6 cells"),
        ("a.csv", "1,5,2,5,3,5,4,5,0,9,1\n", "add a header"),  # Decimal commas split the numbers.
        ("a.csv", "1,2,3,4,0.9,0.8,1\n", "add a header"),  # There is a seventh number.
        ("a.csv", "1,2,3,4,1,0.9\n", "not a whole number"),  # Confidence and class are swapped.
        ("a.csv", "n/a,2,3,4,0.9,1\n", "line 1: x1 is 'n/a'"),
        ("a.csv", "Segmentation fault\n", "no table"),
        ("a.json", '[{"image_id": 1, "bbox": [1, 2, 3, 4]}]', "no 'score'"),
        ("a.json", '[{"image_id": 1', "not valid JSON"),
        ("a.json", "", "not valid JSON"),
        ("a.jsonl", '{"version": 2, "detections": []}', "upgrade"),  # Only version 1 exists.
        ("a.jsonl", '{"detections": []}\n{"detections": [', "not valid JSON.*line 2"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n", "class cx cy w h confidence"),  # It has no confidence.
    ],
)
def test_the_error_for_an_unreadable_file_names_the_problem(file_name, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        write_and_read(file_name, text)


# The commas in this line can be decimal commas or thousands separators.
AMBIGUOUS_LINE = "1,250;2,500;30,125;40,000;1;0\n"
BOX_WITH_DECIMAL_COMMAS = [1.25, 2.5, 30.125, 40]
BOX_WITH_THOUSANDS_COMMAS = [1250, 2500, 30125, 40000]


@pytest.mark.parametrize(
    ("text", "expected_start"),
    [
        (AMBIGUOUS_LINE, "line 1: x1 is '1,250', which can mean 1.250 or 1250"),
        ("1;2;3;4;1;0\n1;-2,500;3;4;1;0\n", "line 2: y1 is '-2,500'"),
        (HEADER + '1,2,"1,250",4,90%,0\n', "line 2: x2 is '1,250'"),
        ("1.250;2;3;4,000;1;0\n", "line 1: y2 is '4,000'"),
    ],
)
def test_a_comma_that_has_two_possible_meanings_is_refused(text, expected_start):
    with pytest.raises(InputError, match=f"{expected_start}.*; write .* with a decimal point"):
        write_and_read("a.csv", text)


# Each of these lines has one number that can be read in only one way. The fifth column is the
# confidence, which cannot be a thousand, so there even 1,000 and 1.000 can only mean 1.
@pytest.mark.parametrize(
    ("unambiguous_line", "expected_box"),
    [
        ("1;2;3;4;0,9;0", BOX_WITH_DECIMAL_COMMAS),
        ("1;2;3;4;1,000;0", BOX_WITH_DECIMAL_COMMAS),
        ("1,5;2;3;4;1;0", BOX_WITH_DECIMAL_COMMAS),
        ("0,250;2;3;4;1;0", BOX_WITH_DECIMAL_COMMAS),
        ("1;2;1234,500;4;1;0", BOX_WITH_DECIMAL_COMMAS),
        ("1;2;1.234,500;4;1;0", BOX_WITH_DECIMAL_COMMAS),
        ("1;2;3;4;0.9;0", BOX_WITH_THOUSANDS_COMMAS),
        ("1;2;3;4;1.000;0", BOX_WITH_THOUSANDS_COMMAS),
        ("1.5;2;3;4;1;0", BOX_WITH_THOUSANDS_COMMAS),
        ("1;2;1,234.500;4;1;0", BOX_WITH_THOUSANDS_COMMAS),
        ("1;2;1,234,567;4;1;0", BOX_WITH_THOUSANDS_COMMAS),
    ],
)
def test_one_unambiguous_number_decides_what_all_commas_mean(unambiguous_line, expected_box):
    first_row, _ = write_and_read("a.csv", AMBIGUOUS_LINE + unambiguous_line)[None]
    assert first_row == [*expected_box, 1, 0]


def test_a_point_before_three_digits_is_a_decimal_point_in_a_table_without_commas():
    rows = write_and_read("a.csv", AMBIGUOUS_LINE.replace(",", "."))[None]
    assert rows == [[1.25, 2.5, 30.125, 40, 1, 0]]


def test_the_decimal_comma_of_one_batch_of_lines_applies_to_the_next_batch(monkeypatch):
    monkeypatch.setattr(table, "_LINES_PER_BATCH", 1)
    _, second_row = write_and_read("a.csv", "1;2;3;4;0,9;0\n" + AMBIGUOUS_LINE)[None]
    assert second_row == [*BOX_WITH_DECIMAL_COMMAS, 1, 0]


@pytest.mark.parametrize("source", [5, 0, 1.5, True, ["a.jpg"], {"name": "a.jpg"}])
def test_a_record_whose_image_name_is_not_a_string_is_refused(source):
    with pytest.raises(InputError, match=r"entry 1: .*the source must be a string"):
        write_and_read("a.jsonl", json.dumps({"source": source, "detections": []}))


# One image's record in version 1 of npyolox's JSONL format.
VERSION_1_LINE = (
    '{"version": 1, "source": "a.jpg", "width": 9, "height": 9, "detections": [{"box": '
    '[5.0, 6.0, 7.0, 8.0], "confidence": 0.5, "class_id": 0, "class_name": "person"}]}\n'
)
VERSION_1_INDENTED_LIST = json.dumps([json.loads(VERSION_1_LINE)], indent=2)


@pytest.mark.parametrize("text", [VERSION_1_LINE, VERSION_1_INDENTED_LIST], ids=["line", "list"])
def test_a_version_1_record_gives_its_rows_class_names_and_image_shape(text):
    assert write_and_read("a.jsonl", text) == {"a.jpg": [SECOND_ROW]}
    results = read_results("a.jsonl")
    assert results.class_names == {0: "person"}
    assert results.image_shapes == {"a.jpg": (9, 9)}


COCO_RESULTS = [
    {"image_id": 1, "category_id": 3, "bbox": [-1.5, 2, 1236, 38.25], "score": 0.875},
    {"image_id": 2, "category_id": 0, "bbox": [5, 6, 2, 2], "score": 0.5, "extra": {"id": 7}},
]
JSON_VARIANTS = {
    "one list": json.dumps(COCO_RESULTS),
    "indented list": json.dumps(COCO_RESULTS, indent=2),
    "JSON Lines": "\n".join(json.dumps(result) for result in COCO_RESULTS),
    "indented objects": "\n".join(json.dumps(result, indent=2) for result in COCO_RESULTS),
    "joined lists": "".join(json.dumps([result]) for result in COCO_RESULTS),
    "joined lists of which the first is empty": "[\n]\n" + json.dumps(COCO_RESULTS),
}


@pytest.mark.parametrize("variant", JSON_VARIANTS)
def test_every_variant_of_coco_json_gives_the_same_rows(variant):
    assert write_and_read("a.json", JSON_VARIANTS[variant]) == {"1": [FIRST_ROW], "2": [SECOND_ROW]}


def test_an_empty_json_list_has_no_detections():
    assert write_and_read("a.json", "[]") == {}


def test_a_malformed_json_entry_is_reported_with_its_number():
    short_box_result = {"image_id": 3, "category_id": 0, "bbox": [1, 2, 3], "score": 0.5}
    with pytest.raises(InputError, match=r"entry 3: .*a box has 3 numbers"):
        write_and_read("a.json", json.dumps([*COCO_RESULTS, short_box_result]))
