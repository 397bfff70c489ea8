"""A mistyped option raises an error that names the option, instead of being ignored.

``shapes`` is the small model that is embedded in the package. The fixture ``shapes_detector`` is a
`Detector` for that model, and ``photos`` is a folder of generated pictures. A recipe holds
pre-processing settings, a preset holds post-processing settings, and a layout says how a model's
outputs are arranged.
"""

import numpy as np
import pytest

from npyolox import Detector, InputError, Letterbox, ModelError, Preset


# The valid values would be "center" and "down".
@pytest.mark.parametrize(("option", "value"), [("placement", "centered"), ("rounding", "floor")])
def test_a_letterbox_rejects_an_unknown_choice(option, value):
    with pytest.raises(InputError, match=f"{option} must be one of"):
        Letterbox.fit(image_shape=(9, 9), input_shape=(32, 32), **{option: value})


@pytest.mark.parametrize("attribute", ["conf", "iou", "info", "model"])
def test_assigning_to_a_setting_of_a_detector_is_an_error(shapes_detector, attribute):
    """If it were allowed, the assignment would have no effect on the detections."""
    with pytest.raises(AttributeError):
        setattr(shapes_detector, attribute, 0.8)


@pytest.mark.parametrize(
    ("options", "expected_word"),
    [
        ({"recipe": "megvi"}, "recipe"),  # instead of "megvii"
        ({"layout": "head"}, "layout"),  # instead of "heads"
        ({"imgsz": "640"}, "imgsz"),
        ({"providers": "cpu"}, "provider"),
        ({"agnostic": "false"}, "agnostic"),
        ({"rect": "no"}, "rect"),
        ({"conf": [0.3]}, "conf"),
        ({"preset": ["megvii"]}, "preset"),
    ],
)
def test_the_error_for_an_invalid_option_names_the_option_and_not_the_model(options, expected_word):
    with pytest.raises(InputError, match=expected_word) as raised:
        Detector("shapes", **options)
    assert not isinstance(raised.value, ModelError)
    assert "shapes" not in str(raised.value)


def test_a_boolean_field_of_a_preset_rejects_a_string():
    with pytest.raises(InputError, match="strict must be True or False"):
        Preset(strict="false")


def test_an_unknown_channel_order_is_an_error_even_when_the_image_is_a_file(
    shapes_detector, photos
):
    """The option ``channels`` describes arrays only, but a wrong value must not go unnoticed."""
    with pytest.raises(InputError, match="channels"):
        shapes_detector(photos / "1.jpg", channels="gbr")


def test_a_threshold_may_be_a_zero_dimensional_array():
    detector = Detector("shapes", conf=np.array(0.3))
    assert detector.pipeline.preset.conf == 0.3
