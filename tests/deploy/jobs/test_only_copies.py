"""A job never deletes a data set's copy of a photo whose original is gone."""

import shutil
from pathlib import Path

import pytest
from outcomes import read_visible_files
from PIL import Image

DATA_SET = ["--format", "yolo-dataset", "-o", "out"]


@pytest.fixture(autouse=True)
def data_set_from_a_card(detect):
    Path("card").mkdir()
    shutil.copy("photos/0.jpg", "card/a.jpg")
    Image.open("photos/1.jpg").save("card/b.bmp")  # The copy of this photo is converted to PNG.
    detect("card", *DATA_SET)


@pytest.mark.parametrize("options", [DATA_SET, ["-o", "out"]])
def test_overwrite_is_refused_after_the_card_was_wiped(detect, options):
    shutil.rmtree("card")
    files_before = read_visible_files("out")
    assert detect("photos/2.jpg", *options, "--overwrite").refused("only copy", "2 such photo(s)")
    assert read_visible_files("out") == files_before

    Path("out/images").rename("rescued")
    assert detect("photos/2.jpg", *options, "--overwrite").status == 0


@pytest.mark.parametrize("mode", ["--resume", "--overwrite"])
def test_a_new_photo_with_an_old_name_does_not_replace_the_old_photos_copy(detect, mode):
    shutil.copy("photos/2.jpg", "card/a.jpg")
    assert detect("card", *DATA_SET, mode).refused("images/a.jpg", "only copy")
    assert Path("out/images/a.jpg").read_bytes() == Path("photos/0.jpg").read_bytes()


def test_a_link_to_the_copy_is_not_an_original(detect):
    Path("card/a.jpg").unlink()
    Path("card/a.jpg").symlink_to(Path("out/images/a.jpg").resolve())
    assert detect("photos/2.jpg", *DATA_SET, "--overwrite").refused("only copy")


def test_copies_are_deleted_if_their_originals_exist(detect):
    assert detect("photos/2.jpg", *DATA_SET, "--overwrite").status == 0
    assert list(read_visible_files("out/images")) == ["2.jpg"]


def test_originals_are_found_among_the_new_sources(detect):
    Path("card").rename("disk")
    assert detect("disk", *DATA_SET, "--overwrite").status == 0
