"""Find objects in photos, folders and videos.

Exit status 1 means that some files could not be read; all other results are written.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from npyolox.cli.options import (
    add_drawing_options,
    add_model_options,
    add_rule_options,
    add_tile_options,
    detector_options,
    drawing_style,
    print_recognition_notes,
    run_mode,
)
from npyolox.cli.printing import print_message, print_results
from npyolox.errors import InputError

if TYPE_CHECKING:
    from npyolox.deploy.jobs.job import Job

_FILE_SUFFIXES = (
    *(".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml", ".jpg", ".jpeg", ".png", ".webp"),
    *(".mp4", ".avi", ".mkv", ".mov"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a photo, a video, a folder (with its subfolders) or a glob; or one live source: "
        "rtsp://..., http, tcp, udp, srt, camera:0 or a FIFO; - reads paths or a video from stdin",
    )
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="DIR", help="write here, not to standard output")
    add(
        "--format",
        choices=("jsonl", "coco", "yolo", "csv", "coco-dataset", "yolo-dataset"),
        action="append",
        default=[],
        help="may be given several times (default with -o: jsonl)",
    )
    add("--crops", action="store_true", help="also save each detection, in DIR/crops/CLASS")
    add(
        "--draw", action="store_true", help="also save pictures and videos with boxes, in DIR/drawn"
    )
    add(
        "--annotations", metavar="FILE", help="COCO annotations to take image and category ids from"
    )
    add("--resume", action="store_true", help="finish the run in DIR")
    add("--overwrite", action="store_true", help="replace the run in DIR")
    add_model_options(parser)
    add_rule_options(parser, by_class=True)
    add_tile_options(parser)
    add_drawing_options(parser)
    add = parser.add_argument_group("live sources").add_argument
    add("--duration", type=float, metavar="SECONDS", help="end after this long")
    add(
        "--drop",
        action=argparse.BooleanOptionalAction,
        help="pass over frames while the detector is busy (default: unless it is a file)",
    )
    add = parser.add_argument_group("scale").add_argument
    add("--vid-stride", type=int, default=1, metavar="N", help="take every N-th frame (default: 1)")
    add(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="do part I of N, from 0 (default: 0/1)",
    )
    add("--scheduler", metavar="ADDRESS", help="run on this dask.distributed scheduler")


def run(arguments: argparse.Namespace) -> int:
    from npyolox._base.arrays import as_count
    from npyolox.deploy.jobs.job import Job
    from npyolox.io.live_sources import LiveSource
    from npyolox.io.output_names import source_root
    from npyolox.io.sources import is_video

    if len(arguments.sources) == 1 and (live := LiveSource.of(arguments.sources[0])):
        from npyolox.cli.live import run_live

        _check_usage(arguments, many=True)
        return run_live(live, arguments)
    if arguments.duration is not None or arguments.drop is not None:
        raise InputError("--duration and --drop are for a live source; a file is read whole")
    failures = 0

    def report(error: InputError) -> None:
        nonlocal failures
        failures += 1
        print_message(f"npyolox: error: {error}")

    passed_over: Counter[str] = Counter()
    paths = _paths(arguments.sources, passed_over)
    many = len(paths) > 1 or is_video(paths[0])
    _check_usage(arguments, many)
    if arguments.scheduler:  # Dask logs pages of tracebacks for what our one line says
        import logging

        logging.disable(logging.ERROR)
    job = Job(
        paths,
        detector_options(arguments),
        report,
        formats=arguments.format or ["jsonl"],
        draw=arguments.draw,
        crops=arguments.crops,
        style=drawing_style(arguments),
        root=source_root(arguments.sources, paths),
        annotations=arguments.annotations,
        vid_stride=as_count("--vid-stride", arguments.vid_stride),
        shard=arguments.shard,
        scheduler=arguments.scheduler,
        joins=Path(arguments.output) if arguments.output and not arguments.overwrite else None,
        passed_over=passed_over,
    )
    print_recognition_notes(job.detector, arguments)
    # A bar would be torn by results that are printed to the same terminal.
    show_bar = many and sys.stderr.isatty() and bool(arguments.output or not sys.stdout.isatty())
    with _progress(None if job.videos else len(job.own), show_bar) as job.on_progress:
        if arguments.output:
            _write(job, arguments)
        else:
            lines = functools.partial(job.lines, arguments.format[0]) if arguments.format else None
            print_results((result.found for result in job.results(job.own)), lines)
    if job.shrunk_in_vain:
        print_message(
            f"npyolox: note: nothing was found in {job.shrunk_in_vain} large image(s), which were "
            "shrunk over six times; for small objects, try --tile"
        )
    if passed_over:
        counts = (f"{count} {kind}" for kind, count in passed_over.items())
        print_message(f"npyolox: note: passed over {'; '.join(counts)}")
    if failures and len(paths) == 1 and not job.count:
        return 2
    if arguments.overwrite and failures and not job.count and job.shard[1] == 1:
        raise InputError(f"no source could be read, so {arguments.output} is left as it was")
    if arguments.output or failures:
        where = f", in {arguments.output}" if arguments.output else ""
        errors = f"; {failures} file(s) had errors" if failures else ""
        print_message(f"{job.count} result(s){where}{errors}")
    return int(failures > 0)


def _paths(sources: list[str], passed_over: Counter[str]) -> list[str]:
    from npyolox.io.sources import expand_source, read_path_list, unique_paths

    paths = []
    for source in sources:
        if source == "-":
            paths += read_path_list(sys.stdin.buffer if sys.stdin else io.BytesIO(), passed_over)
        else:
            paths += expand_source(source, passed_over)
    return unique_paths(paths)


def _write(job: Job, arguments: argparse.Namespace) -> None:
    try:
        job.write(Path(arguments.output), run_mode(arguments))
    except KeyboardInterrupt:
        raise KeyboardInterrupt("to finish, run it again with --resume") from None


def _check_usage(arguments: argparse.Namespace, many: bool) -> None:
    if arguments.resume and arguments.overwrite:
        raise InputError("--resume and --overwrite exclude each other; choose one")
    if not arguments.draw and drawing_style(arguments).keys() - {"font"}:
        raise InputError("the drawing options need --draw")
    if arguments.annotations and "coco" not in arguments.format:
        raise InputError("--annotations gives ids to COCO results; add --format coco")
    folder = arguments.output
    if folder and folder.lower().endswith(_FILE_SUFFIXES) and not os.path.exists(folder):
        raise InputError(
            f"-o takes a folder, and {folder} looks like a file; end it with / if you mean it, "
            "or redirect standard output: --format jsonl > FILE"
        )
    if not folder:
        for flag in ("draw", "crops", "resume", "overwrite"):
            if getattr(arguments, flag):
                raise InputError(f"--{flag} needs a folder to write to; add -o DIR")
        if len(set(arguments.format)) > 1 or any("dataset" in own for own in arguments.format):
            raise InputError("a data set, or several formats, need a folder; add -o DIR")
        if "yolo" in arguments.format and many:
            raise InputError("the yolo format is one file for each image; add -o DIR")


@contextlib.contextmanager
def _progress(total: int | None, shown: bool) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda count: None
        return
    from tqdm import tqdm
    from tqdm.contrib import DummyTqdmFile

    with (
        tqdm(total=total, unit="image") as bar,
        contextlib.redirect_stderr(DummyTqdmFile(sys.stderr)),
    ):
        yield bar.update


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(
            f"expected I/N with I from 0 to N-1, such as 0/4, got {text!r}"
        )
    return int(match[1]), int(match[2])
