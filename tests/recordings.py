"""Run ``npyolox detect`` on a short live stream, and read what it wrote.

The stream is a file on standard input. With ``--live --no-drop`` it is treated as a camera, but it
always gives the same frames, at once.
"""

import csv
import functools
import io
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import av
from kills import run_detect
from PIL import Image

from npyolox.scenes import make_scene

NUM_FRAMES = 3


@functools.cache
def encode_stream():
    """Return an MJPEG stream, which is a series of JPEG files."""
    buffer = io.BytesIO()
    for seed in range(NUM_FRAMES):
        Image.fromarray(make_scene(seed, (120, 160), 2).image).save(buffer, "JPEG")
    return buffer.getvalue()


def record(folder, *options, name="door"):
    """Record the stream into a folder, and return the exit status and the messages."""
    with tempfile.TemporaryFile() as file:
        file.write(encode_stream())
        file.seek(0)
        with mock.patch.object(sys, "stdin", io.TextIOWrapper(file)):
            return run_detect(f"{name}=-", "--live", "--no-drop", "-o", folder, *options)


def read_records(*paths):
    """Return the records of JSONL files, without any line that a test added as a user's note."""
    lines = [line for path in paths for line in Path(path).read_text().splitlines()]
    return [json.loads(line) for line in lines if not line.startswith("#")]


def read_frame_numbers(*paths):
    return [record["frame"] for record in read_records(*paths)]


def read_csv_frame_numbers(*paths):
    """Return the frame number of each row of CSV files, each of which must have a header."""
    frame_numbers = []
    for path in paths:
        lines = [line for line in Path(path).read_text().splitlines() if not line.startswith("#")]
        frame_numbers += [int(row["frame"]) for row in csv.DictReader(lines)]
    return frame_numbers


def list_frame_of_each_detection(records):
    """Return what `read_csv_frame_numbers` must give for the CSV file of these records."""
    return [record["frame"] for record in records for _ in record["detections"]]


def count_video_frames(path):
    with av.open(str(path)) as container:
        return sum(1 for _ in container.decode())
