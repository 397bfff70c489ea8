"""Tests that a file of class names is accepted in UTF-8, and refused in other encodings."""

from pathlib import Path

import pytest

from npyolox import Detector, InputError
from npyolox.io.names import read_name_lists


@pytest.mark.parametrize(
    "text", ["a b\n猫\n", "\ufeffa b\r\n猫\r\n\r\n\r\n", "\n a b \n\n猫", "a b\r猫\r"]
)
def test_line_endings_blank_lines_and_a_byte_order_mark_do_not_change_the_names(
    text, working_folder
):
    Path("names.txt").write_bytes(text.encode())
    assert read_name_lists("names.txt") == [("a b", "猫")]
    # `Detector` reads the same two names. Its error shows their count, because "shapes", the small
    # model that ships with npyolox, needs nine.
    with pytest.raises(InputError, match="2 class names for a model with 9 classes"):
        Detector("shapes", names="names.txt")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gbk"])
def test_class_names_in_another_encoding_are_refused(encoding, working_folder):
    Path("names.txt").write_bytes("cat\n狗\n".encode(encoding))
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_name_lists("names.txt")
