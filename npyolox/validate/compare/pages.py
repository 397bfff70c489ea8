"""A report for CI, as JUnit XML, and for colleagues, as one page of HTML."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from PIL import Image

from npyolox.detections import Detections
from npyolox.render.encoding import encode_picture
from npyolox.render.verdicts import VERDICT_COLOURS, draw_comparison
from npyolox.validate.compare.report import VERDICTS, Report

_PICTURES, _PICTURE_SIDE = 6, 900
# What XML cannot hold, even escaped: control characters, and the bytes of a name that is no text.
_UNWRITABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { padding: .5rem 1rem; border-left: .5rem solid #d53c00; background: #f5f5f5; font-size: 1.4rem }
h1.agrees { border-color: #009e73 } h1.low-precision { border-color: #e69f00 }
table { border-collapse: collapse } h3 { overflow-wrap: anywhere }
th, td { text-align: left; vertical-align: top; padding: .3rem 1rem .3rem 0 }
th, td { border-bottom: 1px solid #ddd }
td:first-child { white-space: nowrap; font-weight: 600 }
div { display: flex; gap: 1rem } figure { flex: 1; margin: 0 }
img { max-width: 100%; max-height: 80vh }
span { padding: 0 .6rem; margin-right: .5rem; border-left: 1rem solid }
"""


def to_junit(report: Report) -> bytes:
    """Return a test case for each stage, which fails unless that stage passes."""
    failures = sum(not stage.match for stage in report.stages)
    counts = {"tests": str(len(report.stages)), "failures": str(failures), "errors": "0"}
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", {"name": "npyolox compare", **counts})
    for stage in report.stages:
        case = SubElement(suite, "testcase", {"classname": "npyolox.compare", "name": stage.name})
        if not stage.match:
            named = ", ".join(cause.id for cause in report.causes if not cause.alternative)
            message = _text(f"{stage.summary}; {named or 'no known cause'}")
            _add(case, "failure", str(report), type=stage.verdict, message=message)
    _add(suite, "system-out", str(report))
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))


def to_html(report: Report) -> bytes:
    """Return a page that needs no other file. The photos are read again, by their paths."""
    page = Element("html", lang="en")
    head, body = SubElement(page, "head"), SubElement(page, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width")
    _add(head, "title", f"npyolox compare: {VERDICTS[report.verdict]}")
    _add(head, "style", _STYLE)
    _add(body, "h1", report.headline(), **{"class": report.verdict})
    for note in report.notes:
        _add(body, "p", note)

    causes = [(f"or {c.id}" if c.alternative else c.id, c.evidence, c.fix) for c in report.causes]
    _table(body, "Causes", ("Cause", "Evidence", "Fix"), causes)
    stages = [
        (own.name, VERDICTS[own.verdict], own.summary, own.judged_from) for own in report.stages
    ]
    for index, stage in reversed(list(enumerate(report.stages, 1))):
        stages[index:index] = [("", "", line, "") for line in stage.details.get("findings", ())]
    _table(body, "Stages", ("Stage", "Verdict", "What was measured", "Judged from"), stages)
    _table(body, "Residuals", (), _figures(report))

    if report.pictures:
        _add(body, "h2", "The worst photos" if report.worst else "A photo")
        legend = SubElement(body, "p")
        for kind, colour in VERDICT_COLOURS.items():
            _add(legend, "span", kind, style=f"border-color: rgb{colour}")
    for name, boxes in list(report.pictures.items())[:_PICTURES]:
        _add(body, "h3", name)
        row = SubElement(body, "div")
        for caption, side, own in ("The reference", 0, "missing"), ("The port", 1, "extra"):
            shown = {
                "matched": boxes["matched"][side],
                "flipped": boxes["flipped"][side],
                own: boxes[own][0],
            }
            figure = SubElement(row, "figure")
            _add(figure, "figcaption", caption)
            SubElement(figure, "img", src=_picture(name, shown), alt=f"{caption}'s boxes")
    return b"<!doctype html>\n" + bytes(ElementTree.tostring(page, "utf-8", method="html"))


def _figures(report: Report) -> list[tuple[str, str]]:
    rows = []
    if report.boxes_matched is not None:
        rows += [
            ("Preset", str(report.preset)),
            ("Photos without a wrong box", f"{report.images_matched} of {report.images}"),
            ("Boxes that match", f"{report.boxes_matched:.1%}"),
        ]
    if report.agreement is not None:
        rows.append(("Agreement", f"{report.agreement:.3f}"))
    if noise := report.noise:
        left = f"{noise['box']:.2g} px, and {noise['score']:.2g} in score"
        rows += [("Median residual, less the causes", left), ("It looks like", noise["looks_like"])]
    return rows


def _picture(path: str, boxes: Mapping[str, Detections]) -> str:
    picture = draw_comparison(
        path, {kind: [found] for kind, found in boxes.items()}, show_verdicts=False
    )
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.BILINEAR)
    return "data:image/jpeg;base64," + base64.b64encode(encode_picture(picture, "a.jpg")).decode()


def _table(
    body: Element, title: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]
) -> None:
    if listed := list(rows):
        _add(body, "h2", title)
        table = SubElement(body, "table")
        for tag, cells in (("th", header), *(("td", row) for row in listed)):
            line = SubElement(table, "tr")
            for cell in cells:
                _add(line, tag, cell)


def _add(parent: Element, tag: str, text: str, **attributes: str) -> None:
    """Add an element. Its text is escaped as it is written, so a user's name stays text."""
    SubElement(parent, tag, attributes).text = _text(text)


def _text(text: str) -> str:
    return _UNWRITABLE.sub("\ufffd", text)
