"""Show where the time goes, and what prepare, --rect, a smaller size and int8 would give."""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import asdict

from npyolox.cli.options import (
    add_model_options,
    add_output_file,
    add_rule_options,
    make_detector,
    output_file,
)
from npyolox.cli.printing import escape_unprintable, print_message, print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "images",
        nargs="*",
        metavar="IMAGE",
        help="photos, folders or videos (default: a generated scene)",
    )
    parser.add_argument("--runs", type=int, default=30, metavar="N", help="default: 30")
    parser.add_argument(
        "--no-options",
        action="store_true",
        help="do not try prepare, --rect, smaller sizes and int8",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_output_file(parser, "also save a plot", "--plot")
    add_model_options(parser)
    add_rule_options(parser)


def run(arguments: argparse.Namespace) -> int:
    from npyolox.io.sources import expand_source
    from npyolox.profiling.timings import profile

    paths = [path for source in arguments.images for path in expand_source(source)]
    detector = make_detector(arguments, photos=paths)
    output = output_file(arguments, *detector.files, *paths)
    result = profile(
        detector,
        arguments.images,
        runs=arguments.runs,
        options=not arguments.no_options,
        on_progress=lambda step: print_message(f"npyolox: {step}") if sys.stderr.isatty() else None,
    )
    if output:
        from npyolox.profiling.plot import plot_profile
        from npyolox.render.figures import save_figure

        save_figure(plot_profile(result), output)
    if arguments.json:
        print(json.dumps(asdict(result), indent=2))
        return 0

    print(
        f"{result.runs} runs at {result.input_shape}, {result.threads} thread(s), {result.provider}"
    )
    print(
        f"{result.anchors} anchors, {result.candidates:.1f} candidates, "
        f"{result.detections:.1f} detections an image\n"
    )
    stages = {**result.stages, "total": {**result.total, "share": 1}}
    rows = [
        (name, f"{t['p50']:.3f}", f"{t['p95']:.3f}", f"{t['share']:.1%}")
        for name, t in stages.items()
    ]
    print_table([("stage", "p50 ms", "p95 ms", "share"), *rows])
    print()
    print_table(
        [
            ("operator", "ms", "share"),
            *(
                (name, f"{t['ms']:.3f}", f"{t['share']:.1%}")
                for name, t in result.operators.items()
            ),
        ]
    )
    print()
    print_table(
        [("threads", "inference ms"), *((n, f"{ms:.3f}") for n, ms in result.sweep.items())]
    )
    print(f"Recommended for one image at a time: --threads {result.recommended_threads}")
    if result.options:
        print()
        figures = (
            (own.name, f"{own.ms:.2f}", f"{own.speed_up:.2f}x", f"{own.agreement:.3f}")
            for own in result.options
        )
        print_table([("setting", "ms an image", "speed-up", "agreement"), *figures])
        print()
        print_table(((own.name, own.command) for own in result.options[1:]), left=2)
    for hint in result.hints:
        print(escape_unprintable(f"Hint: {hint}"))
    return 0
