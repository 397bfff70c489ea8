"""Show how a model is fed and read, with the evidence, and the matching Detector call."""

from __future__ import annotations

import argparse
import json

from npyolox.cli.options import add_model_options, make_detector
from npyolox.cli.printing import escape_unprintable


def configure(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser, flag=False)
    parser.add_argument(
        "photos",
        nargs="*",
        metavar="PHOTOS",
        help="photos, folders or videos to test the recipe on",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    from npyolox import LAYOUTS, RECIPES
    from npyolox.model.recognition import RECIPE_PARTS
    from npyolox.model.trial import TRIED_PARTS

    detector = make_detector(arguments, photos=arguments.photos)
    info, model = detector.info, detector.model
    layout, recipe = LAYOUTS.to_text(info.layout), RECIPES.to_text(info.recipe)
    call = f"npyolox.Detector({arguments.model!r}"
    call += f", layout={layout!r}" if model.file.paths else ""  # not that of the heads inside it
    call += f", recipe={recipe!r}"
    if None in model.size:
        call += f", imgsz={info.input_shape}"
    call += f", names={arguments.names!r})" if arguments.names else ")"
    facts = {
        "input_shape": list(info.input_shape),
        "layout": layout,
        "strides": list(info.strides),
        "classes": info.num_classes,
        "recipe": recipe,
    }
    said = [info.evidence[key] for key in ("recipe", *RECIPE_PARTS) if key in info.evidence]
    if parts := [words for part, words in RECIPE_PARTS.items() if part in info.assumed]:
        said.append(f"still assumed: {', '.join(parts)}")
        if not arguments.photos and info.assumed.intersection(TRIED_PARTS):
            said.append("photos after MODEL can settle all but the padding")
    evidence = {**info.evidence, "recipe": "; ".join(said)}
    ports = {"inputs": model.inputs, "outputs": model.outputs}
    if arguments.json:
        more = {
            "names": info.names,
            "assumed": sorted(info.assumed),
            "evidence": evidence,
            "call": call,
        }
        print(json.dumps({"model": model.file.name, **ports, **facts, **more}, indent=2))
        return 0

    lines = [("model", model.file.name)]
    for kind, listed in ports.items():
        lines += [(kind[:-1], f"{p['name']}: {p['type']} {p['shape']}") for p in listed]
    if info.names:
        shown = ", ".join(info.names[:5]) + (", ..." if len(info.names) > 5 else "")
        facts["classes"] = f"{info.num_classes or len(info.names)} ({shown})"
    for name, value in facts.items():
        lines += [(name, str(value or "none")), ("", f"  {evidence[name]}")]
    for name, text in [*lines, ("call", call)]:
        print(escape_unprintable(f"{name:<12} {text}"))
    return 0
