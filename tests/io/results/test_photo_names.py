"""Tests of the names that photos get in output files, and of pairing such names with photos.

A photo's output stem is the name of its output files without their suffix, such as ``.txt``.
"""

import pytest

from npyolox import InputError
from npyolox.io.output_names import output_stems
from npyolox.io.pairing import pair_names


def test_photos_are_paired_with_names_that_were_written_on_another_machine():
    name_by_photo = {
        "/srv/left/a.jpg": "C:\\data\\left\\a.JPG",
        "/srv/right/a.jpg": "right/a.jpg",
        "/srv/b.png": "b",
    }
    photos_that_match_no_name = ["/srv/middle/a.jpg", "c.jpg"]
    photos = [*name_by_photo, *photos_that_match_no_name]
    assert pair_names(photos, name_by_photo.values()) == name_by_photo


def test_a_photo_that_matches_two_names_equally_well_is_an_error():
    with pytest.raises(InputError, match="cannot tell which"):
        pair_names(["z/a.jpg"], ["x/a.jpg", "y/a.jpg"])


def test_photos_with_the_same_stem_get_different_output_stems():
    stem_by_photo = {
        # A unique stem is kept, even if it looks like a file name.
        "p/one.jpg": "one",
        "p/b.jpg.png": "b.jpg",
        # Equal stems in different folders get their folder.
        "p/x/a.jpg": "x/a",
        "p/y/a.jpg": "y/a",
        # Equal stems in one folder get the photo's suffix, and a number if that name is taken too.
        "p/b.png": "b.png",
        "p/B.png": "B.png-2",  # "B.png" is taken by p/b.png, as letter case is ignored.
        "p/b.jpg": "b.jpg-2",  # "b.jpg" is taken by p/b.jpg.png.
    }
    assert output_stems(list(stem_by_photo)) == stem_by_photo
