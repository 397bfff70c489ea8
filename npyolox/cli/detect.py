"""Find objects in photos, folders and videos.

Exit status 1 means that some files could not be read; all other results are written.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from npyolox.cli.argument_types import parse_path
from npyolox.cli.drawing_options import add_drawing_options, drawing_style
from npyolox.cli.options import (
    add_model_options,
    add_postprocess_options,
    add_tile_options,
    detector_options,
    print_recognition_notes,
)
from npyolox.cli.printing import print_message, print_results
from npyolox.errors import InputError

if TYPE_CHECKING:
    from npyolox.deploy.jobs.job import Job
    from npyolox.deploy.jobs.output_options import OutputOptions
    from npyolox.deploy.jobs.summary import JobSummary


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to its parser."""
    parser.add_argument(
        "sources",
        nargs="+",
        type=parse_path,
        metavar="SOURCE",
        help="a photo, a video, a folder (with its subfolders) or a glob; or one live source: "
        "rtsp://..., http, tcp, udp, srt, camera:0 or a FIFO; - reads paths or a video from stdin",
    )
    _add_output_options(parser)
    add_model_options(parser)
    add_postprocess_options(parser, allow_conf_per_class=True)
    add_tile_options(parser)
    add_drawing_options(parser)
    _add_live_options(parser)
    _add_large_job_options(parser)


def run(arguments: argparse.Namespace) -> int:
    """Run the command, and return its exit status."""
    from npyolox.deploy.jobs.job import Job
    from npyolox.io.live_sources import LiveSource

    output = _output_options(arguments)
    if len(arguments.sources) == 1 and (live_source := LiveSource.of(arguments.sources[0])):
        from npyolox.cli.live import run_live

        return run_live(live_source, output, arguments)
    if arguments.duration is not None or arguments.drop is not None:
        raise InputError("--duration and --drop apply only to a live source; leave them out")

    if arguments.scheduler:
        import logging

        # Dask logs pages of tracebacks for failures that this command reports in one line.
        logging.disable(logging.ERROR)
    job = Job.from_sources(
        arguments.sources,
        sys.stdin.buffer if sys.stdin else io.BytesIO(),
        detector_options(arguments),
        output,
        on_error=lambda error: print_message(f"npyolox: error: {error}"),
        vid_stride=arguments.vid_stride,
        shard=arguments.shard,
        scheduler=arguments.scheduler,
    )
    print_recognition_notes(job.detector, arguments)
    with _progress_bar(job) as advance_bar:
        job.on_progress = advance_bar
        if output.folder:
            _write_results(job)
        else:
            _print_results(job)
    return _print_summary(job.summary, output.folder)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", type=parse_path, metavar="DIR", help="write here, not to standard output")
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
        "--annotations",
        type=parse_path,
        metavar="FILE",
        help="COCO annotations to take image and category ids from",
    )
    add("--resume", action="store_true", help="finish the run in DIR")
    add("--overwrite", action="store_true", help="replace the run in DIR")


def _add_live_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("live sources").add_argument
    add("--duration", type=float, metavar="SECONDS", help="end after this long")
    add(
        "--drop",
        action=argparse.BooleanOptionalAction,
        help="drop frames while the detector is busy (default: yes, unless the source is a file)",
    )


def _add_large_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("large jobs").add_argument
    add("--vid-stride", type=int, default=1, metavar="N", help="take every N-th frame (default: 1)")
    add(
        "--shard",
        type=_parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="split the files into N parts and process part I, counted from 0 (default: 0/1)",
    )
    add("--scheduler", metavar="ADDRESS", help="run on this dask.distributed scheduler")


def _parse_shard(text: str) -> tuple[int, int]:
    """Parse ``I/N``, which selects part I of the files after they are split into N parts."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(
            f"expected I/N with I from 0 to N-1, such as 0/4, got {text!r}"
        )
    return int(match[1]), int(match[2])


def _output_options(arguments: argparse.Namespace) -> OutputOptions:
    from npyolox.deploy.jobs.output_options import OutputOptions

    return OutputOptions(
        folder=arguments.output,
        formats=arguments.format,
        draw=arguments.draw,
        crops=arguments.crops,
        style=drawing_style(arguments),
        annotations=arguments.annotations,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
    )


def _write_results(job: Job) -> None:
    try:
        job.write()
    except KeyboardInterrupt:
        # `npyolox.cli.main` prints the exception's text as advice.
        raise KeyboardInterrupt("to finish, run it again with --resume") from None


def _print_results(job: Job) -> None:
    format_lines = None
    if job.output.formats:
        format_lines = functools.partial(job.lines, job.output.formats[0])
    print_results((result.found for result in job.results(job.shard_paths)), format_lines)


def _print_summary(summary: JobSummary, folder: str | None) -> int:
    """Print the advice and the totals of a finished job, and return the exit status."""
    for note in summary.notes():
        print_message(f"npyolox: note: {note}")
    if summary.only_source_failed:
        return 2  # The job's `on_error` callback has already printed the reason.
    if summary.kept_earlier_run:
        raise InputError(f"no source could be read, so {folder} is left as it was")
    if folder or summary.num_errors:
        message = f"{summary.num_results} result(s)"
        if folder:
            message += f", in {folder}"
        if summary.num_errors:
            message += f"; {summary.num_errors} file(s) had errors"
        print_message(message)
    return 1 if summary.num_errors else 0


@contextlib.contextmanager
def _progress_bar(job: Job) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a progress bar, or that does nothing if no bar is shown."""
    # Results that are printed to the terminal would be mixed up with the bar.
    prints_to_terminal = not job.output.folder and sys.stdout.isatty()
    if prints_to_terminal or not job.has_several_images or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm
    from tqdm.contrib import DummyTqdmFile

    # The bar counts photos and video frames, so a job with videos has no total in advance.
    total = None if job.videos else len(job.shard_paths)
    with (
        tqdm(total=total, unit="image") as bar,
        contextlib.redirect_stderr(DummyTqdmFile(sys.stderr)),  # Messages appear above the bar.
    ):
        yield bar.update
