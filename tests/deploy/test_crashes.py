"""Real processes that are killed, interrupted, starved of disk or cut off."""

import contextlib
import json
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

resource = pytest.importorskip("resource")
DETECT = [sys.executable, "-m", "npyolox", "detect", "many", "-m", "shapes"]
COUNT = 200
INTERRUPTED = b"npyolox: interrupted; to finish, run it again with --resume\n"


@pytest.fixture
def many(photos):
    Path("many").mkdir()
    for index in range(COUNT):
        Path(f"many/{index}.jpg").hardlink_to(photos / f"{index % 4}.jpg")


def results(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def wait_for_lines(process, folder, count):
    journal, deadline = Path(folder, "detections.partial.jsonl"), time.monotonic() + 60
    while process.poll() is None:
        assert time.monotonic() < deadline
        try:
            if journal.read_bytes().count(b"\n") >= count:
                return
        except FileNotFoundError:
            pass
        time.sleep(0.002)


@pytest.mark.parametrize("options", [["--draw"], ["--format", "coco"], ["--format", "yolo"]])
def test_killed_runs_resume_to_the_same_results(many, cli, options):
    cli(*DETECT[3:], "-o", "whole", *options)
    moments = random.Random(0)
    for lines in range(5, COUNT // 2, 20):
        with subprocess.Popen([*DETECT, "-o", "out", "--resume", *options]) as process:
            wait_for_lines(process, "out", lines)
            time.sleep(moments.uniform(0, 0.005))
            process.kill()
        journal = Path("out/detections.partial.jsonl").read_bytes()
        assert process.returncode == -signal.SIGKILL
        assert lines <= journal.count(b"\n") < COUNT
    assert cli(*DETECT[3:], "-o", "out", "--resume", *options).status == 0
    assert results("out") == results("whole")


def test_ctrl_c_leaves_no_final_name_and_a_live_run_holds_its_folder(many, cli):
    def default_handler():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job inherits "ignore"

    command = [*DETECT, "-o", "out", "--format", "coco"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=default_handler) as process:
        wait_for_lines(process, "out", 3)
        process.send_signal(signal.SIGSTOP)
        second = cli(*command[3:], "--resume")
        other = cli(*command[3:], "--overwrite", "--shard", "0/2")
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        assert (process.stderr.read(), process.wait()) == (INTERRUPTED, 130)
    assert other.refused("another run")
    assert second.refused("another run")
    assert not Path("out/detections.json").exists()


@pytest.mark.parametrize(("limit", "options"), [(20_000, []), (10_000, ["--draw"])])
def test_a_full_disk_leaves_nothing_half_written(many, cli, limit, options):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    done = subprocess.run(
        [*DETECT, "-o", "out", *options], capture_output=True, preexec_fn=small_disk
    )
    assert done.returncode == 2
    assert done.stderr.count(b"\n") == 1
    assert re.search(rb"error: out/[\w./-]+: File too large", done.stderr)
    assert [path.name for path in results("out") if path.name[0] != "."] == [
        "detections.partial.jsonl"
    ]
    assert all(map(json.loads, Path("out/detections.partial.jsonl").read_text().splitlines()))
    assert cli(*DETECT[3:], "-o", "out", "--resume", *options).status == 0
    assert Path("out/detections.jsonl").read_text().count("\n") == COUNT


def test_a_closed_pipe_is_quiet(many):
    with subprocess.Popen(DETECT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"many/0.jpg")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.fixture
def dask(many, here):
    """A client, and the processes of its scheduler and two workers, all on loopback."""

    def start(*words, **options):
        command = [sys.executable, "-m", "dask", *words, "--host", "127.0.0.1", "--no-dashboard"]
        local = ["--dashboard-address", "127.0.0.1:0", "--scheduler-file", str(here / "dask.json")]
        return subprocess.Popen([*command, *local], stderr=subprocess.DEVNULL, **options)

    from distributed import Client

    Path("elsewhere").mkdir()  # where the relative paths of the photos lead nowhere
    processes = [start("scheduler", "--port", "0")]
    processes += [
        start("worker", "--nthreads", "1", "--no-nanny", cwd="elsewhere") for _ in range(2)
    ]
    try:
        client = Client(scheduler_file="dask.json", timeout=60, set_as_default=False)
        client.wait_for_workers(2, timeout=60)
        yield client, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
    with contextlib.suppress(Exception):
        client.close(timeout=1)


def on_cluster(client, *options):
    """Start a job that has little patience with a cluster."""
    script = (
        "import sys; from npyolox.deploy import cluster; from npyolox.cli.main import main\n"
        "cluster._NO_WORKER, cluster._RECOUNT, cluster._ANSWER = 1, 0.2, 3\n"
        "sys.exit(main())"
    )
    words = [*DETECT[3:], "-o", "out", "--scheduler", client.scheduler.address, *options]
    return subprocess.Popen(
        [sys.executable, "-c", script, *words], stderr=subprocess.PIPE, text=True
    )


def has_model(client):
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    kept = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.worker_plugins))
    return "npyolox" in f"{plugins}{kept}"


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_cluster_survives_a_killed_client_and_a_lost_worker(dask, cli):
    client, processes = dask
    Path("many/bad.jpg").write_text("hello")
    with on_cluster(client, "--draw") as run:
        wait_for_lines(run, "out", 5)
        run.send_signal(signal.SIGSTOP)
        assert has_model(client)
        run.kill()
    wait_until(lambda: not has_model(client))

    with on_cluster(client, "--draw", "--resume") as run:
        wait_for_lines(run, "out", 40)
        processes[1].kill()
        assert run.poll() is None
        assert "many/bad.jpg: not an image" in run.communicate(timeout=120)[1]
    assert len(client.nthreads()) == 1
    wait_until(lambda: not has_model(client))
    assert cli(*DETECT[3:], "-o", "local", "--draw").status == run.returncode == 1
    assert results("out") == results("local")


@pytest.mark.parametrize(
    ("victims", "how", "words"),
    [
        ([0], signal.SIGKILL, "lost its scheduler"),
        ([0], signal.SIGSTOP, "lost its scheduler"),
        ([1, 2], signal.SIGKILL, "no worker"),
    ],
)
def test_a_lost_cluster_ends_the_job_so_that_it_can_resume(dask, cli, victims, how, words):
    client, processes = dask
    with on_cluster(client) as run:
        wait_for_lines(run, "out", 5)
        for victim in victims:
            processes[victim].send_signal(how)
        try:
            error = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert (run.returncode, error.count("\n")) == (2, 1), error
    assert words in error
    assert cli(*DETECT[3:], "-o", "out", "--resume").err.startswith(f"{COUNT} result(s)")


def test_shards_that_overwrite_together_write_every_label(many, cli):
    cli(*DETECT[3:], "-o", "out", "--format", "yolo", "--conf", 0.5)
    command = [*DETECT, "-o", "out", "--format", "yolo", "--overwrite", "--threads", "1"]
    for options in ["--conf", "0.4"], []:
        shards = [subprocess.Popen([*command, *options, "--shard", f"{i}/6"]) for i in range(6)]
        assert [shard.wait() for shard in shards] == [0] * 6
    cli(*DETECT[3:], "-o", "whole", "--format", "yolo")
    assert results("out/labels") == results("whole/labels")
    assert len(results("out/labels")) == COUNT
