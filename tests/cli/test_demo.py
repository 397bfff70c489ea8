"""Test ``npyolox demo``, which detects geometric shapes in a generated picture.

The ``cli`` fixture runs a command in an empty temporary folder, and returns its exit ``status`` and
its standard output as ``out``.
"""

from PIL import Image


def test_the_demo_finds_all_shapes_and_suggests_the_next_command(cli):
    run = cli("demo")
    assert run.status == 0
    assert "Found 5 of 5" in run.out
    assert "npyolox detect photo.jpg" in run.out


def test_a_second_demo_saves_its_picture_under_a_new_name(cli):
    cli("demo")
    assert "npyolox-demo-2.png" in cli("demo").out
    first_picture = Image.open("npyolox-demo.png")
    assert first_picture.size == (640, 480)
