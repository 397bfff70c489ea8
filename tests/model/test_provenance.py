"""`Detector.info` records the `Origin` of each fact about a model, and which facts are assumed.

A fact can come from an option, from the model file, or from a probe, which runs the model on
generated inputs. A fact that none of these gives is assumed. `Origin.METADATA` stands for anything
that the model file states, including the input size that its graph declares.

The recipe says how a photo becomes the input tensor. Three of its parts can be assumed separately:
"channels", "normalization" and "padding". The layout says how the outputs are arranged. A prepared
model is a copy that `prepare` wrote, with all the model's facts in its metadata.

The test models are variants of `SHAPES_MODEL`, the nine-class model that ships with npyolox.
"megvii" names both the layout and the recipe of Megvii's original YOLOX.
"""

from pathlib import Path

import pytest
from exports import Export, derive_model

from npyolox import Detector, prepare
from npyolox.model.facts import Origin
from npyolox.model.official import SHAPES_MODEL

MODEL_WITH_NORMALIZED_INPUT = Path(__file__).parents[1] / "data" / "shapes-legacy.onnx"
CLASS_NAMES = list("abcdefghi")


@pytest.fixture
def plain_export(tmp_path):
    """Return the path of a model that has a fixed input size and no metadata."""
    return derive_model(SHAPES_MODEL, "megvii", tmp_path)


@pytest.fixture
def dynamic_size_export(tmp_path):
    """Return the path of a model that accepts any height and width, and has no metadata."""
    export = Export(SHAPES_MODEL).with_input(shape=[1, 3, "h", "w"])
    return export.save(tmp_path / "dynamic-size.onnx", [export.flat_rows()])


def get_origins(detector):
    return {name: provenance.origin for name, provenance in detector.info.provenance.items()}


def test_a_probed_model_has_an_assumed_channel_order_and_padding(plain_export):
    detector = Detector(plain_export)
    assert get_origins(detector) == {
        "input_shape": Origin.METADATA,
        "layout": Origin.PROBE,
        "strides": Origin.PROBE,
        "names": Origin.PROBE,
        "recipe": Origin.PROBE,
        "channels": Origin.ASSUMED,
        "padding": Origin.ASSUMED,
    }
    assert detector.info.assumed == {"channels", "padding"}


def test_a_probed_model_with_normalised_input_also_has_an_assumed_normalisation():
    detector = Detector(MODEL_WITH_NORMALIZED_INPUT)
    assert get_origins(detector)["recipe"] is Origin.PROBE
    assert detector.info.assumed == {"channels", "normalization", "padding"}


def test_facts_from_options_are_not_assumed(plain_export):
    detector = Detector(plain_export, layout="megvii", recipe="megvii", names=CLASS_NAMES)
    assert get_origins(detector) == {
        "input_shape": Origin.METADATA,
        "layout": Origin.OPTION,
        "strides": Origin.PROBE,
        "names": Origin.OPTION,
        "recipe": Origin.OPTION,
    }
    assert detector.info.assumed == set()


def test_a_prepared_model_reads_every_fact_from_its_metadata(plain_export, tmp_path):
    prepare(Detector(plain_export, recipe="megvii", names=CLASS_NAMES), tmp_path / "prepared.onnx")
    detector = Detector(tmp_path / "prepared.onnx")
    fact_names = ["input_shape", "layout", "strides", "names", "recipe"]
    assert get_origins(detector) == dict.fromkeys(fact_names, Origin.METADATA)
    assert detector.info.assumed == set()


def test_an_assumption_stays_in_a_prepared_model_until_an_option_replaces_it(
    plain_export, tmp_path
):
    prepare(plain_export, tmp_path / "prepared.onnx")
    detector = Detector(tmp_path / "prepared.onnx")
    assert get_origins(detector)["recipe"] is Origin.METADATA
    assert get_origins(detector)["channels"] is Origin.ASSUMED
    assert detector.info.assumed == {"channels", "padding"}

    detector_with_option = Detector(tmp_path / "prepared.onnx", recipe="megvii")
    assert get_origins(detector_with_option)["recipe"] is Origin.OPTION
    assert detector_with_option.info.assumed == set()


def test_a_dynamic_size_is_assumed_unless_imgsz_gives_it(dynamic_size_export):
    detector = Detector(dynamic_size_export, recipe="megvii")
    assert get_origins(detector)["input_shape"] is Origin.ASSUMED
    assert detector.info.assumed == {"input_shape"}

    detector_with_option = Detector(dynamic_size_export, recipe="megvii", imgsz=256)
    assert get_origins(detector_with_option)["input_shape"] is Origin.OPTION
    assert detector_with_option.info.assumed == set()


@pytest.mark.parametrize(
    ("imgsz", "expected_origin"), [(256, Origin.METADATA), (None, Origin.ASSUMED)]
)
def test_a_prepared_model_remembers_whether_its_dynamic_size_was_assumed(
    dynamic_size_export, tmp_path, imgsz, expected_origin
):
    prepare(Detector(dynamic_size_export, recipe="megvii", imgsz=imgsz), tmp_path / "prepared.onnx")
    assert get_origins(Detector(tmp_path / "prepared.onnx"))["input_shape"] is expected_origin
