import json
from pathlib import Path

import pytest
from exports import derive

from npyolox import Detector, InputError
from npyolox.conventions.class_names import COCO_NAMES
from npyolox.io.names import read_name_lists
from npyolox.model.official import SHAPES_MODEL

NAMES = ("no", "red car", "猫", "007", "e", "f", "g", "h", "i")
CATEGORIES = [
    {"id": 3 * i + 1, "name": name, "supercategory": "all"} for i, name in enumerate(NAMES)
]
FILES = {
    "list.yaml": f"path: x\nnc: 9\nnames: [{', '.join(NAMES)}]  # a comment",
    "map.YML": "names:\n" + "".join(f"  {i}: {name}\n" for i, name in enumerate(NAMES)),
    "coco.json": json.dumps({"images": [], "categories": CATEGORIES[::-1]}),
    "roboflow.json": json.dumps({"categories": [{"id": 0, "name": "all"}, *CATEGORIES]}),
    "list.json": json.dumps(NAMES),
    "ids.json": json.dumps({name: i for i, name in enumerate(NAMES)}),
    "labelmap.txt": "".join(f"{i}  {name}\r\n" for i, name in enumerate(NAMES)),
    "from-one.txt": "".join(f"{i + 1}: {name}\n" for i, name in enumerate(NAMES)),
    "map.pbtxt": "".join(f"item {{\n name: '{n}'\n id: {i + 1}\n}}\n" for i, n in enumerate(NAMES)),
    "classes.py": f"# coding: utf-8\nCLASSES = {NAMES}",
    "line.txt": ", ".join(NAMES),
    "plain": "\ufeff" + "\n".join(NAMES) + "\n\n",
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_gives_the_plain_list(name, here):
    Path(name).write_text(FILES[name], "utf-8")
    assert Detector("shapes", names=name).info.names == NAMES


@pytest.mark.parametrize("names", [",".join(NAMES), dict(enumerate(NAMES)), list(NAMES)])
def test_names_without_a_file(names):
    assert Detector("shapes", names=names).info.names == NAMES


@pytest.mark.parametrize("text", ["30 km/h\n50 km/h", "1 euro\n2 euro", "0\n1"])
def test_names_may_start_with_a_number(text, here):
    Path("n.txt").write_text(text)
    assert read_name_lists("n.txt") == [tuple(text.split("\n"))]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("n.yaml", "nc: 2", "`names:`"),
        ("n.yaml", "names: [a", "not valid YAML"),
        ("n.json", '{"categories": [{"id": 1, "name": ""}]}', "give each class a name"),
        ("n.json", '{"0": "a", "300000000": "b"}', "above 100000"),
        ("n.txt", "a\nb", "2 class names for a model with 9"),
    ],
)
def test_bad_names(name, text, words, cli):
    Path(name).write_text(text)
    assert cli("inspect", "shapes", "--names", name).refused(words)
    assert cli("inspect", "shapes", "--names", "gone.txt").refused("gone.txt", "No such file")


def test_a_custom_model_left_at_80_outputs(scene, shapes, tmp_path):
    path = derive(SHAPES_MODEL, "megvii", tmp_path, 80)
    assert Detector(path)(scene.image).class_name[0].isdecimal()
    short = Detector(path, names=shapes.info.names)
    assert short(scene.image).summary() == shapes(scene.image).summary()
    assert Detector(path, names="coco").info.names == COCO_NAMES
    with pytest.raises(InputError, match=r"3 class names for a model with 80.*uses the others"):
        Detector(path, names="a,b,c")


def test_a_coco_model_takes_no_short_list(data):
    with pytest.raises(InputError, match="79 class names for a model with 80"):
        Detector(data / "models/nano-megvii-416.onnx", names=COCO_NAMES[:79])
