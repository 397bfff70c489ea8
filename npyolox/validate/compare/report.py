"""What a comparison found, as data, as JSON and as text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from npyolox._base.rounding import format_rounded_up
from npyolox.detections import Detections
from npyolox.validate.compare.causes import CAUSES
from npyolox.validate.compare.describe import Difference
from npyolox.validate.compare.hypothesis import Fault, Hypothesis

Verdict = Literal["agrees", "low-precision", "differs"]
# These are the verdicts from best to worst, each with its heading.
VERDICTS: dict[Verdict, str] = {
    "agrees": "Agrees",
    "low-precision": "Low precision",
    "differs": "Differs",
}


@dataclass
class Cause:
    """A mistake of the port, with the evidence for it and the way to fix it.

    Attributes:
        stage: Where the mistake is made, which may be before the first stage that the port gave.
        alternative: Whether this would explain the same difference instead of an earlier cause.
    """

    id: str
    stage: str
    evidence: str
    fix: str
    alternative: bool = False

    @classmethod
    def of(
        cls, cause: str, intended: Hypothesis, evidence: str, alternative: bool = False
    ) -> Cause:
        """Return the cause with this id. Its fix names the intended settings."""
        stage, fix = CAUSES[cause]
        fix = fix.format(recipe=intended.intended_recipe, preset=intended.intended_preset)
        return cls(cause, stage, evidence, fix, alternative)


def causes_of(
    faults: Iterable[Fault], intended: Hypothesis, evidence: str, alternative: bool = False
) -> list[Cause]:
    """Return one cause for each id among the faults."""
    descriptions: dict[str, list[str]] = {}
    for fault in faults:
        descriptions.setdefault(fault.cause, []).append(fault.description)
    return [
        Cause.of(cause, intended, f"The port {' and '.join(parts)}. {evidence}", alternative)
        for cause, parts in descriptions.items()
    ]


@dataclass
class StageReport:
    """The verdict on one stage: ``input``, ``layers``, ``outputs`` or ``detections``.

    Attributes:
        match: Whether the stage passes: it agrees, or differs only in ways that the user accepts.
        judged_from: What the reference's side of the comparison was computed from.
        tolerance: The largest error that was allowed, for each measure.
        min_tolerance: The smallest that would pass. ``None`` if none would, or a cause is known.
        details: Counts and errors, and the boxes that are ``missing``, ``extra`` or borderline
            (``flips``).
        explained: Whether the causes and the noise account for everything that differs.
        has_low_precision: Whether much noise remains in the detections beside the causes.
        seconds: How long the stage took.
    """

    name: str
    verdict: Verdict
    match: bool
    judged_from: str
    summary: str
    tolerance: dict[str, float]
    min_tolerance: dict[str, float] | None
    details: dict[str, Any] = field(default_factory=dict)
    explained: bool = True
    has_low_precision: bool = False
    seconds: float = 0.0


def describe_largest_error(error: float) -> str:
    """Return the summary of a stage that compares tensors."""
    is_finite = math.isfinite(error)
    return f"the largest error is {error:.3g}" if is_finite else "some values are NaN or infinite"


def tensor_evidence(is_explained: bool) -> str:
    """Return the evidence for the causes that a stage which compares tensors has found."""
    return f"Replaying this removes {'the error' if is_explained else 'most of the error'}."


@dataclass
class Report:
    """The result of `compare`, for a photo or a folder. It is true if the port passes.

    Attributes:
        stages: One report for each stage that the port gave, in order.
        differences: What differs. Each has a ``text``, its ``kind``, and the ``scope`` and
            ``group`` of the boxes that it affects, such as ``level`` and ``32``.
        causes: The mistakes that explain the differences, followed by any alternatives.
        next_step: What to do about a difference that has no known cause.
        preset: The preset that the detections were judged by.
        follows: The named presets under which the detections agree.
        cannot_tell: Causes that would not have changed the result on these photos.
        agreement: From 0 to 1, how much the two results have in common. It falls with AP.
        noise: The median ``box`` (in pixels) and ``score`` residuals that no cause accounts for,
            their ``level``, and what they look like (``looks_like``).
        images, images_matched: How many photos there are, and how many have no wrong box.
        boxes_matched: The share of the boxes of both results that match or are borderline.
        worst: Up to ten photos with their numbers of missing and extra boxes, the worst first.
        pictures: For those photos, or for one if none is wrong: the boxes that are ``matched``,
            ``missing``, ``extra`` and ``flipped``, which means borderline.
    """

    stages: list[StageReport] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    next_step: str | None = None
    preset: str | None = None
    follows: list[str] = field(default_factory=list)
    cannot_tell: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    agreement: float | None = None
    noise: dict[str, Any] | None = None
    images: int = 1
    images_matched: int = 0
    boxes_matched: float | None = None
    worst: list[dict[str, Any]] = field(default_factory=list)
    pictures: dict[str, dict[str, list[Detections]]] = field(default_factory=dict, repr=False)
    residuals: Any = field(default=None, repr=False)  # The HTML page plots these rows.

    @property
    def verdict(self) -> Verdict:
        """``agrees``, ``low-precision`` or ``differs``: the worst verdict of any stage."""
        return max((stage.verdict for stage in self.stages), key=list(VERDICTS).index)

    @property
    def first_divergence(self) -> str | None:
        """The first stage that does not pass."""
        return next((stage.name for stage in self.stages if not stage.match), None)

    @property
    def match(self) -> bool:
        """Whether the port agrees, or differs only as ``min_agreement`` and ``allow`` accept."""
        return self.first_divergence is None

    def __bool__(self) -> bool:
        return self.match

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that is valid JSON."""
        data = {name: getattr(self, name) for name in ("match", "verdict", "first_divergence")}
        data |= vars(self)
        del data["pictures"], data["residuals"]
        data["differences"] = [asdict(difference) for difference in self.differences]
        data["causes"] = [asdict(cause) for cause in self.causes]
        data["stages"] = {stage.name: asdict(stage) for stage in self.stages}
        return dict(_replace_nan({"version": 1, **data}))

    def headline(self) -> str:
        """Return the verdict in one line."""
        if self.verdict == "agrees":
            noise = f" The noise looks like {self.noise['looks_like']}." if self.noise else ""
            return f"All stages agree.{noise}"
        if self.verdict == "low-precision":
            accepted = ", which is accepted" if self.match else ""
            agreement = "" if self.agreement is None else f": agreement {self.agreement:.3f}"
            return f"Low precision{agreement}{accepted}."
        if self.match:
            return "Differs, but only in the ways that --allow accepts."
        first = next(stage.name for stage in self.stages if stage.verdict == "differs")
        return f"Differs. First difference: {first}."

    def lines(self) -> Iterator[str]:
        """Yield the report as text: the verdict, what differs, the causes and the next step."""
        yield self.headline()
        for difference in self.differences:
            yield f"  {difference.text}"
        for cause in self.causes:
            yield f"{'Or' if cause.alternative else 'Cause'}: {cause.id}. {cause.evidence}"
            yield f"  Fix: {cause.fix}."
        if self.next_step:
            yield self.next_step
        yield ""
        for stage in self.stages:
            yield f"{stage.name}: {stage.verdict}; {stage.summary} (from {stage.judged_from})"
            for finding in stage.details.get("findings", ()):
                yield f"  {finding}"
            if stage.min_tolerance and not stage.match:
                values = [
                    f"{name} {format_rounded_up(value)}"
                    for name, value in stage.min_tolerance.items()
                ]
                yield f"  smallest tolerance that would pass: {', '.join(values)}"
        if self.images > 1 and self.boxes_matched is not None:
            yield (
                f"{self.images_matched} of {self.images} images have no wrong box under the preset "
                f"{self.preset}."
            )
            for row in self.worst:
                yield f"  {row['source']}: {row['missing']} missing, {row['extra']} extra"
        yield from self.notes


def _replace_nan(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by ``None`` at any depth."""
    if isinstance(value, dict):
        return {key: _replace_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
