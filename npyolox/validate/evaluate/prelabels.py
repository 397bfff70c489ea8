"""Warn the user if the ground truth consists of pre-labels that nobody has corrected.

Pre-labels are a model's detections that `npyolox detect` has written as a data set. A model agrees
almost perfectly with its own pre-labels, so the AP on them says nothing about its accuracy.
"""

from __future__ import annotations

import os
from pathlib import Path

from npyolox._base.files import common_folder, file_digest
from npyolox.io.datasets.annotation_table import Annotations
from npyolox.io.results.run_files import RunFiles, complete_json_lines

_CONSEQUENCE = "AP on those measures agreement with the model that wrote them, not accuracy."


def describe_prelabels(truth: Annotations) -> list[str]:
    """Return a note for the report if the labels are, or may be, uncorrected pre-labels."""
    label_files = [os.path.abspath(file) for file in truth.label_files]
    written_digests = _read_written_digests(Path(common_folder(label_files)))
    if not written_digests:
        if not truth.started_as_prelabels:
            return []
        return [
            "These labels began as a model's own pre-labels, and nothing records whether they "
            f"were corrected. {_CONSEQUENCE}"
        ]

    unchanged_count = 0
    for file in label_files:
        # The record holds only the first digits of each digest.
        if file in written_digests and file_digest(file).startswith(written_digests[file]):
            unchanged_count += 1
    if unchanged_count == 0:
        return []
    return [
        f"{unchanged_count} of {len(label_files)} label file(s) are a model's own pre-labels, "
        f"unchanged since npyolox wrote them. {_CONSEQUENCE}"
    ]


def _read_written_digests(labels_path: Path) -> dict[str, str]:
    """Return the digest of each file that `npyolox detect` wrote into the folder around the labels.

    A run of ``detect`` records these digests in a hidden file, its ledger. The keys of the result
    are absolute paths. The result is empty if the labels are not in the output folder of a run.
    """
    for folder in (labels_path, *labels_path.parents):
        digest_by_path = {}
        for run in RunFiles.all_in(folder):
            for _, event in complete_json_lines(run.ledger):
                if "wrote" in event and event["digest"]:
                    digest_by_path[os.fspath(folder / event["wrote"])] = event["digest"]
        if digest_by_path:
            return digest_by_path
    return {}
