"""No typo is taken in silence, or blamed on something else."""

import numpy as np
import pytest

from npyolox import Detector, InputError, Letterbox, ModelError, Preset


@pytest.mark.parametrize("options", [{"placement": "centered"}, {"rounding": "floor"}])
def test_letterbox(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} must be one of"):
        Letterbox.fit((9, 9), (32, 32), **options)


@pytest.mark.parametrize("name", ["conf", "iou", "info", "model"])
def test_a_detectors_settings_are_fixed(shapes, name):
    with pytest.raises(AttributeError):
        setattr(shapes, name, 0.8)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "megvi"},
        {"layout": "head"},
        {"imgsz": "640"},
        {"providers": "cpu"},
        {"agnostic": "false"},
        {"rect": "no"},
        {"conf": [0.3]},
        {"preset": ["megvii"]},
    ],
)
def test_a_bad_option_is_not_blamed_on_the_model(options):
    with pytest.raises(InputError, match=next(iter(options)).removesuffix("s")) as caught:
        Detector("shapes", **options)
    assert not isinstance(caught.value, ModelError)
    assert "shapes" not in str(caught.value)


def test_a_flag_given_as_text():
    with pytest.raises(InputError, match="strict must be True or False"):
        Preset(strict="false")


def test_channels_are_checked_for_a_file_too(shapes, photos):
    with pytest.raises(InputError, match="channels"):
        shapes(photos / "1.jpg", channels="gbr")


def test_a_threshold_may_be_an_array():
    assert Detector("shapes", conf=np.array(0.3)).pipeline.preset.conf == 0.3
