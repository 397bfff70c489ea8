"""Run random histories of an output folder for a camera, with kills at any step.

Whatever has happened before, a restart continues, no frame number is used twice, and no stored
result or edit is lost. Set NPYOLOX_HISTORIES to try more histories.
"""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import event, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from kills import killed_after
from outcomes import read_visible_files
from recordings import (
    NUM_FRAMES,
    list_frame_of_each_detection,
    read_csv_frame_numbers,
    read_records,
    record,
)

FORMATS = ["--format", "jsonl", "--format", "csv"]
OPTIONS = st.lists(
    st.sampled_from(["--crops", "--draw", "--format=yolo", "--conf=0.5", "--segment=3600"]),
    unique=True,
)
TABLE_NAMES = st.sampled_from(["detections.jsonl", "detections.csv"])


class LiveHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.out = self.root / "out"
        self.numbers = itertools.count()
        self.users_notes = []
        self.stored_records = []
        self.was_killed = False
        self.csv_may_lack_a_frame = False

    def teardown(self):
        shutil.rmtree(self.root)

    def find_files(self, suffix):
        """Return the current, the rotated and the finished files of one format."""
        return sorted(self.root.rglob(f"*detections*{suffix}"))

    def read_all_records(self):
        return sorted(read_records(*self.find_files(".jsonl")), key=lambda record: record["frame"])

    @rule(options=OPTIONS)
    def restart(self, options):
        status, messages = record(self.out, "--resume", *FORMATS, *options)
        assert status == 0, messages
        self.was_killed = False
        records = self.read_all_records()
        assert len(records) == len(self.stored_records) + NUM_FRAMES
        if not self.csv_may_lack_a_frame:
            csv_frames = sorted(read_csv_frame_numbers(*self.find_files(".csv")))
            assert csv_frames == list_frame_of_each_detection(records)
        if "--crops" in options:
            for new_record in records[-NUM_FRAMES:]:
                crops = list(self.out.glob(f"crops/*/door/{new_record['frame']:06d}_*"))
                assert len(crops) == len(new_record["detections"])
        assert list(self.out.rglob("*.part")) == []

    @rule(options=OPTIONS, num_changes=st.integers(0, 45))
    def restart_and_kill(self, options, num_changes):
        with killed_after(num_changes):
            record(self.out, "--resume", *FORMATS, *options)
        self.was_killed = True

    @rule(name=TABLE_NAMES, leaves_empty_file=st.booleans())
    def rotate(self, name, leaves_empty_file):
        path = self.out / name
        if path.exists():
            path.rename(self.root / f"{next(self.numbers)}-{name}")
            if leaves_empty_file:
                path.touch()
            self.csv_may_lack_a_frame |= self.was_killed

    @rule(name=TABLE_NAMES)
    def add_a_note(self, name):
        path = self.out / name
        if path.exists() and path.stat().st_size > 0:
            self.users_notes.append(f"# note {next(self.numbers)}.")
            with path.open("a") as file:
                file.write(self.users_notes[-1] + "\n")
            self.csv_may_lack_a_frame |= self.was_killed

    @rule()
    def overwrite_a_copy(self):
        """Overwrite a copy of the folder. Only a user's edit may prevent that."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "out")
            if self.out.exists():
                shutil.copytree(self.out, copy)
            files_before = read_visible_files(copy)
            status, messages = record(copy, "--overwrite", *FORMATS)
            files_after = read_visible_files(copy)
        event(f"--overwrite gives status {status}")
        has_edit = any(b"# note" in files_before[name] for name in files_before if "/" not in name)
        assert status == (2 if has_edit else 0), messages
        for name, content in files_before.items():
            if has_edit or name.startswith(("segments/", "crops/", "labels/")):
                assert files_after[name] == content

    @invariant()
    def no_result_is_lost_or_numbered_twice(self):
        records = self.read_all_records()
        assert records[: len(self.stored_records)] == self.stored_records
        assert len({record["frame"] for record in records}) == len(records)
        self.stored_records = records

    @invariant()
    def no_edit_is_lost(self):
        paths = self.find_files(".jsonl") + self.find_files(".csv")
        text = "".join(path.read_text() for path in paths)
        assert [note for note in self.users_notes if note not in text] == []


TestLiveHistory = LiveHistory.TestCase
TestLiveHistory.settings = settings(
    max_examples=int(os.environ.get("NPYOLOX_HISTORIES", 25)), stateful_step_count=12
)
