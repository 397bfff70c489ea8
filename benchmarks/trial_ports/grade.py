"""Run `compare` on generated trials, and hold each report against the trial's truth.

- A port is *correct* if it has no fault, or if its faults change none of its results. The verdict
  must then be `agrees`, except that a bf16 port may also be `low-precision`.
- A cause is *false* if it is not marked as an alternative and is not true of a planted fault. The
  cause `low-precision` is true only of bf16.
- A fault is *large* if it changes a result and its ratio to the noise (see effects.py) is 3 or
  more. A port with a large fault must not pass.
- A known fault is *named* if it is among the causes, and not merely as an alternative.
- An unknown fault is *described* if one difference has an acceptable kind, and also the scope and
  the group that the fault is confined to, if any.

An exception from `compare` counts as a report that fails the port and says nothing.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import npyolox

MIN_LARGE_RATIO = 3
MIN_AGREEMENT = 0.9

Truth = dict[str, Any]  # the content of a truth.json, or one of its faults

# Each total is printed as a label, the name of a count, and the name of the count it is a share of.
TOTALS = (
    ("Correct ports that fail", "correct fails", "correct"),
    ("  not counted: correct bf16 ports that do not pass", "bf16 rejected", "correct bf16"),
    ("Ports with a false cause", "false cause", "ports"),
    ("  with a planted cause as an alternative", "false cause with alternative", "ports"),
    ("  without", "false cause without alternative", "ports"),
    ("Ports with a fault of 3x the noise or more that pass", "large passes", "large"),
    ("  as agrees", "large passes as agrees", "large"),
    ("  as an accepted low-precision", "large passes as low-precision", "large"),
    ("Known faults of 3x the noise or more that are named", "large named", "large known"),
    ("  also counting alternatives", "large listed", "large known"),
    ("Known faults that change a result and are named", "named", "known"),
    ("Unknown faults of 3x the noise or more that are described", "described", "large unknown"),
    ("Ports on which compare raised an exception", "exception", "ports"),
)


class Outcome(NamedTuple):
    """The parts of a report that are graded."""

    verdict: str
    passes: bool
    causes: list[str]
    alternatives: list[str]
    differences: list[Any]
    exception: str = ""


class Grade(NamedTuple):
    counts: Counter[str]  # the names are those of TOTALS
    mistakes: list[str]


def run_compare(folder: Path, truth: Truth) -> Outcome:
    trial_folder = folder / "trials" / truth["id"]
    try:
        report = npyolox.compare(
            trial_folder / "photos",
            trial_folder / "detections.csv",
            folder / "models" / f"{truth['model']}.onnx",
            preset="megvii",
            recipe=truth["recipe"],
            min_agreement=MIN_AGREEMENT,
        )
    except Exception as error:
        return Outcome("no verdict", False, [], [], [], repr(error))
    causes = [cause.id for cause in report.causes if not cause.alternative]
    alternatives = [cause.id for cause in report.causes if cause.alternative]
    return Outcome(report.verdict, report.match, causes, alternatives, report.differences)


def is_large(truth: Truth) -> bool:
    return truth["changes_result"] and truth["ratio"] >= MIN_LARGE_RATIO


def describes(difference: Any, fault: Truth) -> bool:
    group = Path(difference.group).name if difference.scope == "photo" else difference.group
    return (
        difference.kind in fault["kinds"]
        and fault["scope"] in (None, difference.scope)
        and fault["group"] in (None, group)
    )


def grade_verdict(truth: Truth, outcome: Outcome, grade: Grade) -> None:
    if not truth["changes_result"]:
        grade.counts["correct"] += 1
        right_verdicts = ["agrees"]
        if truth["noise"] == "bf16":
            right_verdicts.append("low-precision")
            grade.counts["correct bf16"] += 1
            grade.counts["bf16 rejected"] += not outcome.passes
        if outcome.verdict not in right_verdicts:
            grade.counts["correct fails"] += 1
            grade.mistakes.append("a correct port fails")
    elif is_large(truth) or any(is_large(fault) for fault in truth["faults"]):
        grade.counts["large"] += 1
        if outcome.passes:
            grade.counts.update(["large passes", f"large passes as {outcome.verdict}"])
            grade.mistakes.append("a large fault passes")


def grade_causes(truth: Truth, outcome: Outcome, grade: Grade) -> None:
    planted_causes = {cause for fault in truth["faults"] for cause in fault["true_causes"]}
    true_causes = planted_causes | {"low-precision"} if truth["noise"] == "bf16" else planted_causes
    false_causes = [cause for cause in outcome.causes if cause not in true_causes]
    if not false_causes:
        return
    grade.counts["false cause"] += 1
    grade.mistakes.append(f"false cause {', '.join(false_causes)}")
    if planted_causes.intersection(outcome.alternatives):
        grade.counts["false cause with alternative"] += 1
    else:
        grade.counts["false cause without alternative"] += 1


def grade_known_fault(fault: Truth, outcome: Outcome, grade: Grade) -> None:
    is_named = fault["id"] in outcome.causes
    if fault["changes_result"]:
        grade.counts["known"] += 1
        grade.counts["named"] += is_named
    if is_large(fault):
        grade.counts["large known"] += 1
        grade.counts["large named"] += is_named
        grade.counts["large listed"] += is_named or fault["id"] in outcome.alternatives
        if not is_named:
            grade.mistakes.append(f"{fault['id']} is not named")


def grade_unknown_fault(fault: Truth, outcome: Outcome, grade: Grade) -> None:
    if not is_large(fault):
        return
    grade.counts["large unknown"] += 1
    if any(describes(difference, fault) for difference in outcome.differences):
        grade.counts["described"] += 1
    else:
        expected = format_difference("|".join(fault["kinds"]), fault["scope"], fault["group"])
        grade.mistakes.append(f"not described as {expected}")


def grade_trial(truth: Truth, outcome: Outcome) -> Grade:
    grade = Grade(Counter(["ports"]), [])
    if outcome.exception:
        grade.counts["exception"] += 1
        grade.mistakes.append(f"compare raised {outcome.exception}")
    grade_verdict(truth, outcome, grade)
    grade_causes(truth, outcome, grade)
    for fault in truth["faults"]:
        if fault["is_known"]:
            grade_known_fault(fault, outcome, grade)
        else:
            grade_unknown_fault(fault, outcome, grade)
    return grade


def format_difference(kind: str, scope: str | None, group: str | None) -> str:
    return ":".join(text for text in (kind, scope, group) if text)


def format_wrong_trial(truth: Truth, outcome: Outcome, mistakes: list[str]) -> str:
    faults = [f"{fault['id']} ({fault['ratio']:.1f}x)" for fault in truth["faults"]]
    differences = [
        format_difference(difference.kind, difference.scope, Path(difference.group).name)
        for difference in outcome.differences
    ]
    return (
        f"{truth['id']} {truth['model']} {truth['noise']} {truth['corners']}, "
        f"{' + '.join(faults) or 'no fault'}: {'; '.join(mistakes)}. Report: {outcome.verdict}, "
        f"causes {outcome.causes}, alternatives {outcome.alternatives}, differences {differences}"
    )


def grade_split(folder: Path, trial_ids: list[str] | None = None) -> None:
    """Print a line for each trial that `compare` gets wrong, and then the totals."""
    if trial_ids is None:
        trial_ids = sorted(path.name for path in (folder / "trials").iterdir())
    counts: Counter[str] = Counter()
    for trial_id in trial_ids:
        truth = json.loads((folder / "trials" / trial_id.zfill(3) / "truth.json").read_text())
        outcome = run_compare(folder, truth)
        grade = grade_trial(truth, outcome)
        counts.update(grade.counts)
        if grade.mistakes:
            print(format_wrong_trial(truth, outcome, grade.mistakes), flush=True)

    print()
    for label, count_name, total_name in TOTALS:
        count = counts[count_name]
        total = counts[total_name]
        share = f" ({count / total:.1%})" if total else ""
        print(f"{label}: {count} of {total}{share}")
