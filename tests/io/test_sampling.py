"""Tests of which frames are sampled from short, long and damaged videos.

`sample_video_frames` samples one video. `shuffled_sample` and `expand_to_images` call it to take up
to 48 frames in total from a list of sources. The ``min_photos`` argument of `shuffled_sample` has
no effect in these tests, because it applies only to sources without a video.

Each frame of a test video has its number written into its colour, so a sample shows which frames
were taken.
"""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from videos import write_clip

from npyolox import ImageError
from npyolox.io import video
from npyolox.io.sampling import expand_to_images, sample_video_frames, shuffled_sample

pytestmark = pytest.mark.usefixtures("working_folder")


def write_numbered_video(path, frame_count):
    """Write a lossless video in which ``256 * red + green`` is the number of each frame."""
    frames = []
    for number in range(frame_count):
        red, green = divmod(number, 256)
        frames.append(np.full((16, 16, 3), (red, green, 0), np.uint8))
    return write_clip(path, frames, "libx264rgb", "rgb24", {"crf": "0"})


def write_truncated_video(path, full_frame_count, kept_frame_count):
    """Write a numbered video, and cut off the file after ``kept_frame_count`` frames."""
    write_numbered_video(path, full_frame_count)
    with av.open(path) as container:
        packets = list(container.demux())
        kept_byte_count = packets[kept_frame_count].pos
    Path(path).write_bytes(Path(path).read_bytes()[:kept_byte_count])
    return path


def read_frame_numbers(frames):
    numbers = []
    for pixels in frames:
        red, green, _blue = pixels[0, 0].tolist()
        numbers.append(256 * red + green)
    return numbers


@pytest.fixture
def decoded_frame_numbers(monkeypatch):
    """Return a list that receives the number of every frame that is decoded during the test."""
    numbers = []
    original_read_frames = video.read_frames

    def read_and_record_frames(path):
        for frame in original_read_frames(path):
            numbers.append(frame.number)
            yield frame

    monkeypatch.setattr(video, "read_frames", read_and_record_frames)
    return numbers


@pytest.mark.parametrize("path", ["a.mp4", "a.mkv", "a.h264"])
@pytest.mark.parametrize(
    ("frame_count", "expected_frame_numbers"),
    [(1, [0]), (3, [0, 1, 2]), (20, [0, 5, 10, 15]), (100, [0, 10, 20, 30])],
)
def test_samples_are_evenly_spaced_up_to_the_frame_limit(path, frame_count, expected_frame_numbers):
    write_numbered_video(path, frame_count)
    frames = sample_video_frames(path, count=4, frame_limit=40)
    assert read_frame_numbers(frames) == expected_frame_numbers


def test_frames_are_decoded_only_as_far_as_they_are_requested(decoded_frame_numbers):
    frames = sample_video_frames(write_numbered_video("a.mkv", 100), count=4, frame_limit=40)
    next(frames)
    assert decoded_frame_numbers == [0]
    list(frames)
    assert decoded_frame_numbers == list(range(31))  # The last frame of the sample is number 30.


def test_a_truncated_video_is_sampled_over_the_frames_that_remain():
    write_truncated_video("a.mkv", full_frame_count=100, kept_frame_count=20)
    frames = sample_video_frames("a.mkv", count=4, frame_limit=100)
    assert read_frame_numbers(frames) == [0, 5, 10, 15]


def test_shuffled_sample_spans_320_frames_and_expand_to_images_spans_3000():
    write_numbered_video("a.mkv", 3100)
    shuffled_numbers = read_frame_numbers(shuffled_sample(["a.mkv"], min_photos=5))
    assert shuffled_numbers == [index * 320 // 48 for index in range(48)]
    expanded_numbers = read_frame_numbers(expand_to_images("a.mkv"))
    assert expanded_numbers == [index * 3000 // 48 for index in range(48)]


def test_shuffled_sample_divides_its_frames_among_the_videos(decoded_frame_numbers):
    write_numbered_video("a.mkv", 400)
    shutil.copy("a.mkv", "b.mkv")
    assert len(list(shuffled_sample(["a.mkv", "b.mkv"], min_photos=5))) == 48
    assert len(decoded_frame_numbers) <= 320  # The limit on decoding is for both videos together.


def test_the_frames_before_a_damaged_frame_are_kept():
    # Motion JPEG packets are independent images, so erasing the last packet loses only one frame.
    write_clip("a.avi", [np.zeros((16, 16, 3), np.uint8)] * 10, "mjpeg", "yuvj420p")
    content = bytearray(Path("a.avi").read_bytes())
    with av.open("a.avi") as container:
        last_packet = list(container.demux())[9]
        content[last_packet.pos : last_packet.pos + last_packet.size] = bytes(last_packet.size)
    Path("a.avi").write_bytes(content)

    with pytest.raises(ImageError, match="damaged or truncated"):
        list(sample_video_frames("a.avi", count=48, frame_limit=100))
    assert len(expand_to_images("a.avi")) == 9
    assert len(list(shuffled_sample(["a.avi"], min_photos=5))) == 9


@pytest.mark.parametrize("bad_path", ["text.mp4", "no-frames.avi"])
def test_an_unreadable_video_fails_expand_to_images_but_not_shuffled_sample(bad_path):
    Path("text.mp4").write_text("hello")
    write_truncated_video("no-frames.avi", full_frame_count=10, kept_frame_count=0)
    sources = [bad_path, write_numbered_video("good.mkv", 3)]

    with pytest.raises(ImageError, match=bad_path):
        expand_to_images(sources)
    assert read_frame_numbers(shuffled_sample(sources, min_photos=5)) == [0, 1, 2]
