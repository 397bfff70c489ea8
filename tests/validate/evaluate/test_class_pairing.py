"""Tests of the rule that pairs a model's classes with the categories of the ground truth."""

import pytest
from dataset_files import (
    LabelledObject,
    read_report,
    write_coco,
    write_photos,
    write_results,
    write_text,
    write_voc_labels,
    write_yolo_labels,
)


def one_object_of_each(names):
    """Return a data set of one photo, in which the objects stand in a row."""
    return {"1": [LabelledObject(name, 32 * i, 8, 24, 24) for i, name in enumerate(names)]}


@pytest.fixture
def run_eval(cli):
    """Return a function that scores detections of some classes on objects of some categories.

    The first detection lies on the first object, the second on the second, and so on.
    """
    write_photos("photos", ["1"])

    def run(categories, detected_classes, *options, model_names=None):
        model_names = model_names or list(dict.fromkeys(detected_classes))
        write_coco("truth.json", one_object_of_each(categories), list(dict.fromkeys(categories)))
        write_results(one_object_of_each(detected_classes), model_names)
        arguments = ["--results", "results.jsonl", "--names", ",".join(model_names), "--json"]
        return cli("eval", "photos", "truth.json", *arguments, *options)

    return run


def test_voc_and_darknet_spellings_are_aliases(run_eval):
    voc_names = ["aeroplane", "motorbike", "sofa", "tvmonitor", "pottedplant", "diningtable"]
    coco_names = ["airplane", "motorcycle", "couch", "tv", "potted plant", "dining table"]
    for categories, classes in [(voc_names, coco_names), (coco_names, voc_names)]:
        report = read_report(run_eval(categories, classes))
        assert report["per_class"] == dict.fromkeys(categories, 100)
        assert f"{categories[2]}={classes[2]}" in report["class_pairing"]


def test_an_accented_letter_may_be_one_character_or_two(run_eval):
    assert read_report(run_eval(["caf\u00e9"], ["cafe\u0301"]))["AP"] == 100


def test_a_class_that_occurs_only_in_unscored_photos_does_no_harm(cli):
    scored_photo = one_object_of_each(["cat"])
    write_photos("photos", scored_photo)
    write_coco("truth.json", scored_photo)
    write_results({**scored_photo, "unscored": [LabelledObject("dog", 0, 0, 9, 9)]})
    result = cli("eval", "photos", "truth.json", "--results", "results.jsonl", "--json")
    assert read_report(result)["per_class"] == {"cat": 100, "dog": None}


def test_an_equal_name_comes_before_an_alias(run_eval):
    report = read_report(run_eval(["couch", "sofa"], ["couch"]))
    assert report["per_class"] == {"couch": 100, "sofa": None}


def test_other_names_are_paired_only_by_map_however_well_the_boxes_fit(run_eval):
    assert run_eval(["pedestrian"], ["person"]).refused("cannot match", "--map")
    assert "--map" in run_eval(["pedestrian", "car"], ["person", "car"]).err
    mapped = run_eval(["pedestrian", "car"], ["person", "car"], "--map", "pedestrian=person")
    report = read_report(mapped)
    assert report["per_class"] == {"pedestrian": 100, "car": 100}
    assert report["class_pairing"] == "by --map (pedestrian=person), and the others by name"


@pytest.mark.parametrize(
    ("categories", "classes", "pairs", "expected_aps"),
    [
        (["car", "van"], ["car", "car"], "van=car", {"car": 100, "van": None}),
        (["vehicle", "vehicle"], ["car", "bus"], "vehicle=car,vehicle=bus", {"vehicle": 100}),
        (["cat", "dog"], ["dog", "cat"], "cat=dog,dog=cat", {"cat": 100, "dog": 100}),
        (["cat", "dog"], ["0", "1"], "dog=1", {"cat": None, "dog": 100}),
    ],
)
def test_map_can_join_split_and_swap_classes(run_eval, categories, classes, pairs, expected_aps):
    report = read_report(run_eval(categories, classes, "--map", pairs))
    assert report["per_class"] == expected_aps
    assert report["best"]["recall"] == 100


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [("cat", "CATEGORY=CLASS"), ("person=cat", "no category 'person'"), ("cat=x", "no class 'x'")],
)
def test_a_wrong_map_is_refused(run_eval, pairs, cause):
    assert run_eval(["cat"], ["person"], "--map", pairs).refused("--map", cause)


def test_a_model_without_names_follows_the_category_ids_if_the_counts_are_equal(run_eval):
    report = read_report(run_eval(["dog", "cat"], ["0", "1"]))
    assert report["AP"] == 100
    assert report["class_pairing"] == "in the order of their ids"
    assert run_eval(["dog", "cat"], ["0", "1", "2"]).refused("cannot match", "--names")


def test_an_order_that_the_boxes_contradict_is_refused_and_not_repaired(run_eval):
    refusal = run_eval(["dog", *["cat"] * 5], ["1", *["0"] * 5], model_names=["0", "1"])
    assert refusal.refused("contradict", "class 0 lie on objects annotated as cat")


def test_labels_without_names_need_as_many_classes_as_the_model(cli):
    dataset = one_object_of_each(["cat", "dog"])
    write_photos("set", dataset)
    write_yolo_labels("set", dataset)
    write_results(dataset)
    command = ["eval", "set", "--results", "results.jsonl", "--json", "--names"]
    assert read_report(cli(*command, "cat,dog"))["AP"] == 100
    assert cli(*command, "cat,dog,bird").refused("classes.txt")
    write_text("set/classes.txt", "cat\ndog\n")
    assert read_report(cli(*command, "cat,dog,bird"))["AP"] == 100


def test_voc_has_no_order_for_a_model_without_names(cli):
    write_photos("voc", ["1"])
    write_voc_labels("voc", one_object_of_each(["cat", "dog"]))
    write_results(one_object_of_each(["0", "1"]), ["0", "1"])
    assert cli("eval", "voc", "--results", "results.jsonl").refused("--names")
