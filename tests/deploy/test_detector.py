import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from exports import derive
from PIL import Image

from npyolox import Detector, ImageError, InputError
from npyolox._base import cpus
from npyolox.model.official import SHAPES_MODEL
from npyolox.model.session import Model
from npyolox.scenes import CLASS_NAMES, make_scene
from npyolox.testing import assert_detections_close

SCENES = [make_scene(seed, (200 + 20 * seed, 300)).image for seed in range(7)]


def assert_all_close(results, expected):
    for found, wanted in zip(results, expected, strict=True):
        assert_detections_close(found, wanted)


def test_every_kind_of_input_gives_one_result(shapes, scene, here):
    picture, expected = Image.fromarray(scene.image), shapes(scene.image)
    picture.save("a.png")
    assert sorted(expected.class_id) == sorted(scene.class_id)
    for image in "a.png", Path("a.png"), Path("a.png").read_bytes(), picture:
        assert_detections_close(shapes(image), expected)
    assert_detections_close(shapes(scene.image[..., ::-1].copy(), channels="bgr"), expected)
    assert shapes("a.png").source == "a.png"
    with pytest.raises(ImageError, match="got int"):
        shapes(7)


def test_swapped_channels_show(shapes, scene):
    names = " ".join(sorted(shapes(scene.image, channels="bgr").class_name))
    swap = {"red": "blue", "blue": "red", "green": "green"}
    true = (CLASS_NAMES[class_id].split() for class_id in scene.class_id)
    assert names == " ".join(sorted(f"{swap[colour]} {form}" for colour, form in true))


def test_detections_index_and_print(shapes, scene):
    found = shapes(scene.image)
    sure = found[found.confidence > found.confidence[2]]
    assert len(sure) == 2
    assert sure.class_name.tolist() == found.class_name[:2].tolist()
    assert found[-1].xyxy.shape == (1, 4)
    assert len(found[[]]) == 0
    assert len(list(found)) == len(found)
    assert str(found).count("\n") == len(found)
    assert "1 red ellipse" in repr(found)


def test_options(scene):
    assert set(Detector("shapes", classes=["Red Ellipse", 8])(scene.image).class_id) == {0, 8}
    assert (
        Detector("shapes", max_det=1, names=list("abcdefghi"))(scene.image).class_name[0]
        in "abcdefghi"
    )
    for options, words in (
        ({"providers": ["Nope"]}, "CPUExecutionProvider"),
        ({"threads": 0}, "threads"),
        ({"classes": [9]}, "0 to 8"),
        ({"rect": True}, "prepare"),
        ({"preset": "fast"}, "megvii-cpp"),
    ):
        with pytest.raises(InputError, match=words):
            Detector("shapes", **options)


def test_threads_share_one_detector(shapes):
    with ThreadPoolExecutor(4) as pool:
        assert_all_close(pool.map(shapes, SCENES * 4), list(map(shapes, SCENES)) * 4)


@pytest.mark.parametrize(("name", "sizes"), [("batch-of-3", [3, 3, 1]), ("dynamic-batch", [7])])
def test_a_list_fills_the_batch(shapes, tmp_path, monkeypatch, name, sizes):
    detector, expected = Detector(derive(SHAPES_MODEL, name, tmp_path)), list(map(shapes, SCENES))
    assert_all_close(detector.stream(SCENES), expected)
    seen, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda self, t, *a: seen.append(len(t)) or run(self, t, *a))
    assert_all_close(detector(SCENES), expected)
    assert seen == sizes
    assert detector([]) == []


def test_an_endless_stream_reads_little_ahead_and_stops_its_threads(shapes):
    pulled, buffer = itertools.count(), np.empty((200, 300, 3), np.uint8)

    def camera():
        for image in itertools.cycle(SCENES):
            next(pulled)
            buffer[:] = image[:200]  # one buffer for every frame, as OpenCV can do
            yield buffer

    stream = shapes.stream(camera(), workers=3)
    assert_all_close(itertools.islice(stream, 21), [shapes(image[:200]) for image in SCENES] * 3)
    stream.close()
    assert next(pulled) <= 21 + 6
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("npyolox")]


def test_a_stream_reports_errors_in_their_turn(shapes, photos):
    sources, errors = ["photos/0.jpg", "gone.jpg", np.zeros((9, 9, 3)), "photos/1.jpg"], []
    assert [found.source for found in shapes.stream(sources, on_error=errors.append)] == sources[
        ::3
    ]
    assert ["gone.jpg" in str(errors[0]), "float64" in str(errors[1])] == [True, True]
    stream = shapes.stream(sources)
    assert next(stream).source == "photos/0.jpg"
    with pytest.raises(ImageError, match=r"gone\.jpg"):
        next(stream)
    assert len(list(shapes.stream(photos))) == 4
    assert len(list(shapes.stream(SCENES[0]))) == 1


def test_results_before_a_failing_source_are_not_lost(shapes):
    def camera():
        yield from SCENES[:3]
        raise OSError("unplugged")

    results = []
    with pytest.raises(OSError, match="unplugged"):
        for found in shapes.stream(camera()):
            results.append(found)
    assert len(results) == 3


def test_a_pickled_detector_carries_its_model(shapes, scene, tmp_path):
    path = derive(SHAPES_MODEL, "heads", tmp_path)
    data = pickle.dumps(Detector(path))
    path.unlink()
    assert_detections_close(pickle.loads(data)(scene.image), shapes(scene.image))


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            4,
        ),
        (
            "3:cpuacct,cpu:/",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cpus_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    for name, text in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpus, "_PROCESS_CGROUPS_FILE", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    assert cpus.usable_cpus() == expected
