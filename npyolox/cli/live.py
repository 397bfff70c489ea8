"""``detect`` on a live source."""

from __future__ import annotations

import argparse
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from npyolox._base.arrays import as_count
from npyolox.cli.options import make_detector
from npyolox.cli.printing import print_message, print_results
from npyolox.deploy.detector import detection_pipeline
from npyolox.deploy.jobs.output_options import OutputOptions
from npyolox.deploy.jobs.pictures import Pictures
from npyolox.deploy.jobs.plan import check_video_formats
from npyolox.deploy.jobs.recording import Recording
from npyolox.deploy.live import LiveResult, watch
from npyolox.errors import ImageError, InputError
from npyolox.io.live import LiveReader
from npyolox.io.live_sources import LiveSource
from npyolox.io.results import writers


def run_live(source: LiveSource, output: OutputOptions, arguments: argparse.Namespace) -> int:
    """Detect until the source ends, the time is up, or a signal comes."""
    output.check(has_several_images=True)
    formats = output.formats_or_default
    check_video_formats(formats)
    if arguments.scheduler or arguments.shard != (0, 1):
        raise InputError("a live source is read here, whole; leave out --scheduler and --shard")
    pictures = Pictures(output.draw, output.crops, output.style)
    detector, recording = make_detector(arguments), None
    names = detector.info.names or ()
    if arguments.output:
        folder = Path(arguments.output)
        recording = Recording(
            folder, output.mode, source, formats, pictures, detection_pipeline(detector)
        )
    stride = as_count("--vid-stride", arguments.vid_stride)
    first = recording.first_number if recording else 0
    reader = LiveReader(source, arguments.duration, arguments.drop, stride, first)
    count, failure = 0, None

    def results() -> Iterator[LiveResult]:
        nonlocal count, failure
        try:
            for seen in watch(detection_pipeline(detector), reader):
                if first and reader.is_file:  # its frames would be there twice
                    raise InputError(
                        "a streamed file cannot be resumed; name it, or pass --overwrite"
                    )
                count += 1
                yield seen
        except ImageError as error:  # what came before it is finished as usual
            failure = error

    with _on_signals(reader.stop):
        if recording:
            recording.write(results())
        else:
            bom = writers.needs_bom((source.name, *names))
            lines = {
                "csv": lambda records: writers.csv_lines(records, True, bom, live=True),
                "jsonl": lambda records: map(writers.jsonl_line, records),
            }
            chosen = lines[formats[0]] if arguments.format else None
            print_results((found for _, _, found in results()), chosen)
    if failure and not count:
        raise failure
    if failure:
        print_message(f"npyolox: error: {failure}")
    where = f", in {arguments.output}" if arguments.output else ""
    losses = f"; the connection was lost {reader.losses} time(s)" if reader.losses else ""
    keep = " (--no-drop keeps all)" if reader.dropped and source.kind == "pipe" else ""
    print_message(f"{count} result(s){where}; {reader.dropped} frame(s) dropped{keep}{losses}")
    if count and "channels" in detector.info.assumed:
        print_message(
            f"npyolox: note: the channel order ({detector.info.recipe.channels}) was assumed; "
            "`npyolox prepare --photos` settles it, and --recipe states it"
        )
    return int(failure is not None)


@contextlib.contextmanager
def _on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Let Ctrl-C and SIGTERM end the stream, as its usual end."""
    numbers = signal.SIGINT, signal.SIGTERM
    may_handle = threading.current_thread() is threading.main_thread()
    before = {own: signal.signal(own, lambda *_: stop()) for own in numbers if may_handle}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
