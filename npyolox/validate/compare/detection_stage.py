"""Judge a port's final boxes: diagnose on a few photos, then hold that against them all."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from npyolox._base.arrays import Array
from npyolox.conventions.presets import Preset
from npyolox.detections import Detections
from npyolox.io.results.form import PortFormat
from npyolox.io.sampling import sample_evenly
from npyolox.stages.agreement import agreement, agreement_sums
from npyolox.validate.compare.diagnosis import Diagnosis, Evidence
from npyolox.validate.compare.flips import LOOSE, Judgement, Slack, judge
from npyolox.validate.compare.output_stage import UNREADABLE
from npyolox.validate.compare.photo import ComparedPhoto
from npyolox.validate.compare.report import Report, StageReport, Verdict, to_causes
from npyolox.validate.compare.residuals import MOST_AGREEING, Noise
from npyolox.validate.compare.setups import Setup
from npyolox.validate.compare.trial import Trial
from npyolox.validate.matching import min_tolerance_to_match

_DIAGNOSED = 24  # photos
_WORST, _LISTED = 10, 20  # photos, and boxes of each kind, in a report
# The shares of boxes that may be wrong by chance: with the noise that agrees, and at low precision.
_STRAY, _STRAY_AT_LOW_PRECISION = 0.002, 0.1


class _Tally(NamedTuple):
    """One photo's counts, under the rules that the port means to follow."""

    matched: int
    missing: int
    extra: int
    flipped: int
    boxes: int  # ours and theirs
    unexplained: int  # errors that are left with the departures that were found
    sums: Array  # of agreement


def check_detections(
    trial: Trial, base: Setup, presets: Mapping[str, Preset], report: Report
) -> None:
    """Add the stage to the report."""
    names = list(trial.port.detections)
    form, photos, evidence, found = _read_and_diagnose(
        trial, base, presets, sample_evenly(names, _DIAGNOSED)
    )
    tallies = _tally_all(trial, base, form, found, photos, names)
    unseen = [name for name in names if name not in photos and tallies[name].unexplained]
    if unseen and not _is_explained(tallies, found.noise):
        # What only a few photos have, such as EXIF or a crowd, may not have been in the sample.
        worst = sorted(unseen, key=lambda name: -tallies[name].unexplained / tallies[name].boxes)
        chosen = [*worst[: _DIAGNOSED // 3], *sample_evenly(list(photos), 2 * _DIAGNOSED // 3)]
        photos = trial.map(lambda name: _photo(trial, name, base, form), chosen)
        evidence, earlier = Evidence(list(photos.values()), base, presets, trial.workers), found
        found = evidence.diagnose()
        again = (
            names
            if found.preset != earlier.preset
            else [*photos, *(unseen if found.setup != earlier.setup else ())]
        )
        tallies |= _tally_all(trial, base, form, found, photos, again)

    meant, slack = _meant(found, base), _slack(trial, found.noise)
    departures, explained = found.setup.guess - base.guess, _is_explained(tallies, found.noise)
    errors = sum(tally.missing + tally.extra for tally in tallies.values())
    verdict: Verdict = "differs"
    if trial.tolerances.keys() & {"box", "score"}:
        verdict = "differs" if errors else "agrees"
    if verdict != "agrees" and explained and not departures:
        if found.noise.relative_score > MOST_AGREEING:
            verdict = "low-precision"
        elif not trial.tolerances.keys() & {"box", "score"}:
            verdict = "agrees"

    if verdict == "agrees":
        bases = {name: replace(meant, base_preset=preset) for name, preset in presets.items()}
        report.follows = [
            name
            for name, setup in bases.items()
            if name == found.preset
            or not any(judge(own, setup, slack).errors for own in photos.values())
        ]
        if len(names) <= _DIAGNOSED:
            report.cannot_tell += evidence.untested(meant, found.noise)
    else:
        _blame(report, found, base, evidence, tallies)
    _add_notes(report, found, presets, form, trial.port.form)
    _add_totals(trial, report, found, tallies, base, form)
    judgements = [(photo, judge(photo, meant, slack)) for photo in photos.values()]
    stage = _stage_report(trial, verdict, tallies, judgements, slack, meant)
    stage.explained = explained or verdict == "agrees"
    if verdict != "agrees" and (departures or len(names) > len(photos)):
        stage.min_tolerance = None
    report.stages.append(stage)


def _read_and_diagnose(
    trial: Trial, base: Setup, presets: Mapping[str, Preset], names: list[str]
) -> tuple[PortFormat, dict[str, ComparedPhoto], Evidence, Diagnosis]:
    """Diagnose in each form that their numbers could be in, and keep the one that fits best."""
    stated = trial.port.form
    plain = replace(stated, units="photo", scores="1")
    photos = trial.map(lambda name: _photo(trial, name, base, plain), names)
    table = np.concatenate(
        [
            np.c_[own.found.xyxy, own.found.confidence]
            for own in photos.values()
            if own.found is not None
        ]
    )
    table = table[np.isfinite(table).all(1)]
    units: Sequence[Any] = [stated.units]
    if stated.units == "auto":
        fractions = len(table) and abs(table[:, :4]).max() <= 2
        units = ["photo-fraction", "input-fraction"] if fractions else ["photo"]
    scores: Sequence[Any] = [stated.scores]
    if stated.scores == "auto":
        scores = ["100", "1"] if 1.5 < table[:, 4].max(initial=0) <= 100 else ["1"]

    attempts = []
    for own_units, own_scores in itertools.product(units, scores):
        form = replace(stated, units=own_units, scores=own_scores)
        read = {name: _in_form(photo, form, base) for name, photo in photos.items()}
        evidence = Evidence(list(read.values()), base, presets, trial.workers)
        found = evidence.diagnose()
        left = evidence.errors(found.setup, found.noise.at_most_agreeing(), LOOSE)
        attempts.append(((left, len(found.setup.guess)), (form, read, evidence, found)))
        if not left and found.setup.guess == base.guess:
            break
    return min(attempts, key=lambda attempt: attempt[0])[1]


def _photo(trial: Trial, name: str, base: Setup, form: PortFormat) -> ComparedPhoto:
    """Return a photo with their detections, and the last of their tensors that can stand in."""
    photo = trial.fed_as_theirs(name, base)
    outputs = None
    if not any(suspect.id in UNREADABLE for suspect in base.guess):
        outputs = trial.their_outputs(photo, base)
    if outputs is not None and not all(np.isfinite(own).all() for own in outputs):
        outputs = None
    found = trial.port.found_in(name, photo.shape())
    return _in_form(photo.given(found, photo.input, outputs), form, base)


def _in_form(photo: ComparedPhoto, form: PortFormat, base: Setup) -> ComparedPhoto:
    """Bring their detections to the photo's pixels and to scores up to 1."""
    assert photo.found is not None
    if (form.units, form.scores) == ("photo", "1"):
        return photo
    boxes, letterbox = photo.found.xyxy, photo.letterbox(base)
    if form.units.endswith("fraction"):
        shape = letterbox.image_shape if form.units == "photo-fraction" else letterbox.input_shape
        boxes = boxes * (shape[::-1] * 2)
    if form.units.startswith("input"):
        boxes = letterbox.to_image(boxes)
    found = replace(photo.found, xyxy=boxes, confidence=photo.found.confidence / int(form.scores))
    return photo.given(found, photo.input, photo.outputs)


def _meant(found: Diagnosis, base: Setup) -> Setup:
    """Return the rules that the port means to follow, with what earlier stages were blamed for."""
    return found.setup.guessing(base.guess)


def _slack(trial: Trial, noise: Noise) -> Slack:
    tolerances = trial.tolerances
    return Slack(noise.at_most_agreeing(), LOOSE, tolerances.get("box"), tolerances.get("score"))


def _tally_all(
    trial: Trial,
    base: Setup,
    form: PortFormat,
    found: Diagnosis,
    held: Mapping[str, ComparedPhoto],
    names: Sequence[str],
) -> dict[str, _Tally]:
    meant, slack, fitted = (
        _meant(found, base),
        _slack(trial, found.noise),
        Slack(found.noise, LOOSE),
    )
    # A second inference for every photo would double the time, and only confirm the sample.
    confirms = found.setup.for_input == meant.for_input or len(names) <= 4 * _DIAGNOSED

    def tally(name: str) -> _Tally:
        photo = held.get(name) or _photo(trial, name, base, form)
        assert photo.found is not None
        judgement = judge(photo, meant, slack)
        unexplained = judgement.errors
        if (found.setup, fitted) != (meant, slack):
            unexplained = (
                judge(photo, found.setup, fitted).errors if confirms or name in held else 0
            )
        plain = judgement.ours
        if base.guess or photo.input is not None or photo.outputs is not None:
            plain = photo.given().detect(meant.guessing(frozenset()))
        return _Tally(
            len(judgement.matching.expected_index),
            len(judgement.missing),
            len(judgement.extra),
            len(judgement.flipped_missing) + len(judgement.flipped_extra),
            len(judgement.ours) + len(photo.found),
            unexplained,
            agreement_sums(plain, photo.found),
        )

    return trial.map(tally, names)


def _is_explained(tallies: Mapping[str, _Tally], noise: Noise) -> bool:
    """Whether what is left is no more than that noise leaves."""
    left, boxes = (
        sum(own.unexplained for own in tallies.values()),
        sum(own.boxes for own in tallies.values()),
    )
    if not noise.is_numeric:
        return False
    if noise.relative_score > MOST_AGREEING:
        return left <= max(_STRAY_AT_LOW_PRECISION * boxes, 1)
    # Chance spoils a box here and there, never a whole photo.
    spoilt = any(
        own.unexplained > max(own.boxes / 10, 2) or 0 < own.boxes == own.unexplained
        for own in tallies.values()
    )
    return left <= (_STRAY * boxes if noise.measurable and not spoilt else 0)


def _blame(
    report: Report, found: Diagnosis, base: Setup, evidence: Evidence, tallies: Mapping[str, _Tally]
) -> None:
    setup, noise = found.setup, found.noise
    for cause in to_causes(setup, setup.guess - base.guess, ""):
        without = setup.guessing(frozenset(own for own in setup.guess if own.id != cause.id))
        before = evidence.noise(without)
        wrong = [evidence.errors(own, noise, LOOSE) for own in (without, setup)]
        result = f"with that, {wrong[1]} boxes are wrong instead of {wrong[0]}"
        if before.pixels > 2 * noise.pixels + 0.01 or before.score > 2 * noise.score + 1e-4:
            result = (
                f"with that, residuals fall from {before.pixels:.2g} px and {before.score:.2g} "
                f"in score to {noise.pixels:.2g} and {noise.score:.2g}"
            )
        report.causes += to_causes(setup, setup.guess - without.guess, result)
    for other, named in found.alternatives.items():
        result = f"these photos cannot tell that from {named.id}"
        report.causes += to_causes(setup, [other], result, alternative=True)


def _add_notes(
    report: Report,
    found: Diagnosis,
    presets: Mapping[str, Preset],
    form: PortFormat,
    stated: PortFormat,
) -> None:
    if len(presets) > 1 and report.follows:
        cannot = "; these photos cannot tell them apart" if len(report.follows) > 1 else ""
        report.notes.append(f"The port follows {' and '.join(report.follows)}{cannot}.")
    elif len(presets) > 1:
        report.notes.append(f"It is judged by the preset {found.preset}, the nearest.")
    for field, usual in ("units", "photo"), ("scores", "1"):
        if getattr(stated, field) == "auto" and (value := getattr(form, field)) != usual:
            report.notes.append(f"Its numbers fit best as --form {field}={value}, and are read so.")


def _add_totals(
    trial: Trial,
    report: Report,
    found: Diagnosis,
    tallies: Mapping[str, _Tally],
    base: Setup,
    form: PortFormat,
) -> None:
    errors = {name: tally.missing + tally.extra for name, tally in tallies.items()}
    worst = sorted(filter(errors.__getitem__, errors), key=lambda name: -errors[name])[:_WORST]
    noise = found.noise
    report.preset = found.preset
    report.images_matched = sum(not count for count in errors.values())
    report.boxes_matched = 1 - sum(errors.values()) / max(
        sum(own.boxes for own in tallies.values()), 1
    )
    report.worst = [
        {"source": name, "missing": tallies[name].missing, "extra": tallies[name].extra}
        for name in worst
    ]
    report.agreement = agreement(np.sum([tally.sums for tally in tallies.values()], axis=0))
    if noise.boxes:
        report.noise = {"box": noise.pixels, "score": noise.score, "looks_like": noise.looks_like}

    def picture(name: str) -> dict[str, list[Detections]]:
        photo = _photo(trial, name, base, form)
        plain = photo.given(photo.found)  # from the photo itself, where the boxes belong
        return _sorted_boxes(
            plain, judge(plain, found.setup.guessing(frozenset()), _slack(trial, noise))
        )

    report.pictures = trial.map(picture, worst or list(tallies)[:1])


def _sorted_boxes(photo: ComparedPhoto, judgement: Judgement) -> dict[str, list[Detections]]:
    """Return each kind of box. ``matched`` and ``flipped`` have ours, then theirs."""
    assert photo.found is not None
    ours, matching = judgement.ours, judgement.matching
    theirs = replace(photo.found, names=ours.names)
    return {
        "matched": [ours[matching.expected_index], theirs[matching.actual_index]],
        "flipped": [ours[list(judgement.flipped_missing)], theirs[list(judgement.flipped_extra)]],
        "missing": [ours[judgement.missing]],
        "extra": [theirs[judgement.extra]],
    }


def _stage_report(
    trial: Trial,
    verdict: Verdict,
    tallies: Mapping[str, _Tally],
    judgements: list[tuple[ComparedPhoto, Judgement]],
    slack: Slack,
    meant: Setup,
) -> StageReport:
    matched, missing, extra, flipped = np.sum([own[:4] for own in tallies.values()], 0).tolist()
    listed: dict[str, list[dict[str, Any]]] = {"missing": [], "extra": [], "flips": []}
    least, allowed, broken, theirs = [], [(0.0, 0.0)], 0, 0
    for photo, judgement in judgements:
        assert photo.found is not None
        sorted_boxes, ours = _sorted_boxes(photo, judgement), judgement.ours
        rows = {
            kind: [row for own in found for row in own[:_LISTED].to_dict()["detections"]]
            for kind, found in sorted_boxes.items()
            if kind != "matched"
        }
        reasons = [
            *list(judgement.flipped_missing.values())[:_LISTED],
            *list(judgement.flipped_extra.values())[:_LISTED],
        ]
        listed["flips"] += [
            row | {"reason": why} for row, why in zip(rows["flipped"], reasons, strict=True)
        ]
        for kind in "missing", "extra":
            listed[kind] = (listed[kind] + rows[kind])[:_LISTED]
        least.append(
            min_tolerance_to_match(ours, photo.found)
            if judgement.errors
            else judgement.matching.max_errors
        )
        pixels = slack.pixels(ours.xyxy, min(photo.letterbox(meant).scale))
        allowed.append((pixels.max(initial=0), slack.scores(ours.confidence).max(initial=0)))
        broken += int((~np.isfinite(np.c_[photo.found.xyxy, photo.found.confidence]).all(1)).sum())
        theirs += len(photo.found)

    summary = f"{matched} matched, {missing} missing, {extra} extra"
    if flipped:
        reasons = list(dict.fromkeys(row["reason"] for row in listed["flips"]))
        summary += f", {flipped} flipped harmlessly" + (
            f" ({'; '.join(reasons)})" if reasons else ""
        )
    if broken:
        summary += f", {broken} with NaN or infinite values"
    port = trial.port
    basis = "their outputs" if port.outputs else "their input" if port.inputs else "the photo"
    if 0 < len(port.outputs or port.inputs) < len(tallies):
        basis += " where given"

    def by_measure(rows: Sequence[Any]) -> dict[str, float]:
        return dict(zip(("box", "score"), np.max(rows, axis=0).tolist(), strict=True))

    ours_count = sum(len(judgement.ours) for _, judgement in judgements)
    return StageReport(
        "detections",
        verdict,
        verdict == "agrees",
        basis,
        summary,
        by_measure(allowed),
        None if None in least else by_measure(least),
        {"ours": ours_count, "theirs": theirs, "matched": matched, **listed},
    )
