"""Find a model's recipe, which says how a photo becomes the input tensor.

Each ``from_`` function consults one source, and returns ``None`` if that source does not say.
`recognise` tries them in order. The last source is the probe, which runs the model on images of
random square blocks. It can measure only whether the model expects values from 0 to 255 or
normalised values. The rest of the recipe is assumed from the model's likely exporter.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from npyolox.conventions.layouts import Layout
from npyolox.conventions.recipes import RECIPES, Normalization, Recipe
from npyolox.errors import ModelError
from npyolox.model.facts import RECIPE_PARTS, Fact, Origin
from npyolox.model.recognition.output_layout import ResolvedOutputs
from npyolox.model.recognition.probe import AnchorProbe
from npyolox.model.recognition.request import KNOWN_FILE, STORED_BY_PREPARE, RecognitionRequest
from npyolox.stages.heads import box_offsets


class _SignalLimits(NamedTuple):
    """The limits for a signal, which is a measurement that shows whether input is normalised."""

    unnormalized_below: float
    normalized_above: float

    def says_normalized(self, value: float) -> bool | None:
        """Return whether the value indicates normalised input, or ``None`` between the limits."""
        if self.unnormalized_below <= value <= self.normalized_above:
            return None
        return value > self.normalized_above


# The first signal is the response to faint blocks: how much they change the box outputs. The blocks
# are a strong pattern in normalised input, but a quarter of a grey level in 0..255 input. On public
# exports, 0..255 models responded with 0.001 to 0.067, and normalised ones with 0.68 to 0.99.
_FAINT_CONTRAST = 0.25
_FAINT_RESPONSE_LIMITS = _SignalLimits(0.12, 0.24)

# The second signal is the response to blocks around 0, divided by the response to the same blocks
# around mid-grey. Mid-grey is far outside the range of normalised input, and saturates a model that
# expects such input. On public exports, the ratio was 0.1 to 1.4 for 0..255 and 5 to 11 for
# normalised input.
_STRONG_CONTRAST = 2
_MID_GREY = 128
_SENSITIVITY_RATIO_LIMITS = _SignalLimits(1.5, 3.0)

# Very faint blocks separate plain 0..1 input, in which they span two grey levels, from ImageNet
# normalisation, in which they span half a grey level. The limit applies to the response to very
# faint blocks, divided by the response to faint blocks. The limit was set on ten networks: four
# exceeded it at 0..1, and with ImageNet normalisation the highest value was 0.15.
_VERY_FAINT_CONTRAST = 0.008
_MIN_RELATIVE_RESPONSE_FOR_UNIT_INPUT = 0.4


class ResolvedRecipe(NamedTuple):
    """A recipe, and which of its parts are only assumed, as keys of `RECIPE_PARTS`."""

    recipe: Recipe
    assumed_parts: frozenset[str] = frozenset()


def from_option(
    request: RecognitionRequest, outputs: ResolvedOutputs
) -> Fact[ResolvedRecipe] | None:
    """Use the ``recipe`` option."""
    if request.recipe is None:
        return None
    return Fact(ResolvedRecipe(request.recipe), Origin.OPTION)


def from_metadata(
    request: RecognitionRequest, outputs: ResolvedOutputs
) -> Fact[ResolvedRecipe] | None:
    """Use the recipe that `prepare` stored. The parts that `prepare` assumed are still assumed."""
    if request.stored is None:
        return None
    assumed_parts = request.stored.assumed.intersection(RECIPE_PARTS)
    resolved = ResolvedRecipe(request.stored.recipe, assumed_parts)
    return Fact(resolved, Origin.METADATA, STORED_BY_PREPARE)


def from_known_file(
    request: RecognitionRequest, outputs: ResolvedOutputs
) -> Fact[ResolvedRecipe] | None:
    """Use Megvii's recipe for the official models and the one that ships with npyolox."""
    if request.model.file.known_layout is None:
        return None
    return Fact(ResolvedRecipe(RECIPES["megvii"]), Origin.METADATA, KNOWN_FILE)


def from_probe(request: RecognitionRequest, outputs: ResolvedOutputs) -> Fact[ResolvedRecipe]:
    """Measure the input scale, and assume the rest of the recipe."""
    normalization: Normalization
    if request.model.input.dtype == "uint8":
        normalization, detail = "none", "the input is uint8, so it takes values of 0..255"
    elif outputs.anchor_probe is None:
        raise _unknown_scale_error("the model's own NMS hides the values that would show it")
    else:
        normalization, detail = _measure_normalization(outputs.anchor_probe)

    assumed_parts = {"channels", "padding"}
    if normalization == "none":
        # Megvii trains on BGR, and PaddleDetection on RGB.
        is_paddle = bool(request.model.input.paddle_inputs)
        recipe = replace(RECIPES["megvii"], channels="rgb" if is_paddle else "bgr")
    else:
        # The probe cannot reliably tell plain 0..1 input from ImageNet normalisation.
        assumed_parts.add("normalization")
        recipe_name = "centered" if _looks_like_bubbliiiing(request, outputs) else "legacy"
        recipe = replace(RECIPES[recipe_name], normalization=normalization)
    return Fact(ResolvedRecipe(recipe, frozenset(assumed_parts)), Origin.PROBE, detail)


def alternative_recipe(recipe: Recipe, part: str) -> Recipe:
    """Return the recipe with the other channel order, or with the other kind of normalisation."""
    if part == "channels":
        return replace(recipe, channels="bgr" if recipe.channels == "rgb" else "rgb")
    return replace(recipe, normalization="imagenet" if recipe.normalization == "unit" else "unit")


def _looks_like_bubbliiiing(request: RecognitionRequest, outputs: ResolvedOutputs) -> bool:
    """Return whether the export outputs plain logits, as bubbliiiing/yolox-pytorch's do.

    That popular implementation of YOLOX trains with the ``centered`` recipe, which puts the photo
    in the middle of its padding.
    """
    runs_as_exported = outputs.model is request.model
    has_plain_logits = replace(outputs.layout, arrangement="nchw") == Layout()
    return runs_as_exported and has_plain_logits and outputs.layout.arrangement != "nhwc"


def _measure_normalization(anchor_probe: AnchorProbe) -> tuple[Normalization, str]:
    """Return the normalisation that the model expects, and a clause with the measurements.

    At least one of the two signals must lie outside its limits, and the two must not disagree.
    """
    faint_response = _measure_response(anchor_probe, 0, _FAINT_CONTRAST)
    response_at_zero = _measure_response(anchor_probe, 0, _STRONG_CONTRAST)
    response_at_grey = _measure_response(anchor_probe, _MID_GREY, _STRONG_CONTRAST)
    # The ratio is capped at 1000, because a saturated model may not respond at all.
    sensitivity_ratio = response_at_zero / max(response_at_grey, response_at_zero / 1000, 1e-9)
    detail = (
        f"a faint pattern changes the box outputs by {faint_response:.3f}, and the model is "
        f"{sensitivity_ratio:.1f} times as sensitive to input around 0 as around {_MID_GREY}"
    )

    verdicts = {
        _FAINT_RESPONSE_LIMITS.says_normalized(faint_response),
        _SENSITIVITY_RATIO_LIMITS.says_normalized(sensitivity_ratio),
    }
    verdicts.discard(None)
    if len(verdicts) != 1 or response_at_zero == 0:
        raise _unknown_scale_error(detail)
    is_normalized = verdicts.pop()
    if not is_normalized:
        return "none", f"{detail}, so it expects input of 0..255"

    detail += ", so it expects normalised input"
    # In a quantised model, rounding turns even the faintest pattern into a response, so the test
    # with very faint blocks would mislead.
    if anchor_probe.probe.model.file.mentions_operator("QuantizeLinear"):
        return "imagenet", detail
    very_faint_response = _measure_response(anchor_probe, 0, _VERY_FAINT_CONTRAST)
    relative_response = very_faint_response / max(faint_response, 1e-9)
    detail += f"; a much fainter pattern has {relative_response:.2f} times the effect"
    if relative_response > _MIN_RELATIVE_RESPONSE_FOR_UNIT_INPUT:
        return "unit", f"{detail}, which suggests plain 0..1"
    return "imagenet", detail


def _measure_response(anchor_probe: AnchorProbe, grey: float, contrast: float) -> float:
    """Return the mean change of the undecoded boxes when random blocks are added to a flat grey."""
    flat_offsets = box_offsets(anchor_probe.as_heads(anchor_probe.probe.run_blocks(grey, 0)))
    block_outputs = anchor_probe.probe.run_blocks(grey, contrast)
    block_offsets = box_offsets(anchor_probe.as_heads(block_outputs))
    # A model may overflow on input that is far outside its range. That counts as no response.
    with np.errstate(invalid="ignore"):
        change = float(np.abs(block_offsets - flat_offsets).mean())
    return change if np.isfinite(change) else 0.0


def _unknown_scale_error(reason: str) -> ModelError:
    return ModelError(
        f"cannot tell whether the model expects 0..255 or normalised input ({reason}); choose "
        f"one of {', '.join(RECIPES)} with recipe= (--recipe)"
    )
