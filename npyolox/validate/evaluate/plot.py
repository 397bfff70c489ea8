"""An evaluation's precision-recall curves and its confusion matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from npyolox.render.figures import new_figure
from npyolox.validate.evaluate.evaluation import Evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMED_CURVES = 9
_MATRIX_CLASSES = 20


def plot_evaluation(evaluation: Evaluation) -> Figure:
    """Return a Matplotlib figure. The commonest classes are named, and the rest shown together."""
    figure, (curves, matrix) = new_figure(2, (15, 7.5))
    instances = [own.instances for own in evaluation.classes.values()]
    commonest = np.argsort(np.negative(instances), kind="stable").tolist()
    _draw_curves(curves, evaluation, commonest)
    _draw_matrix(matrix, evaluation, commonest)
    return figure


def _draw_curves(axes: Any, evaluation: Evaluation, commonest: list[int]) -> None:
    names, curves = list(evaluation.curves), np.array(list(evaluation.curves.values()))
    recall = np.linspace(0, 1, curves.shape[1])
    axes.plot(recall, curves[commonest[_NAMED_CURVES:]].T, color="0.88", linewidth=0.6)
    lines = [axes.plot(recall, curves[index])[0] for index in commonest[:_NAMED_CURVES]]
    lines += axes.plot(recall, curves.mean(0), color="black", linewidth=3)
    labels = [f"{_text(names[i])} {100 * curves[i].mean():.1f}" for i in commonest[:_NAMED_CURVES]]
    labels.append(f"mean of {len(names)} classes {100 * curves.mean():.1f}")
    axes.legend(
        lines, labels, title="AP50", loc="upper center", bbox_to_anchor=(0.5, -0.08), ncols=4
    )
    axes.set(xlim=(0, 1), ylim=(0, 1.02), xlabel="recall", ylabel="precision")
    axes.set_title("Precision and recall at IoU 0.5")


def _draw_matrix(axes: Any, evaluation: Evaluation, commonest: list[int]) -> None:
    names = list(evaluation.classes)
    groups = [[own] for own in commonest[:_MATRIX_CLASSES]]
    labels = [_text(names[own]) for own in commonest[:_MATRIX_CLASSES]]
    if others := commonest[_MATRIX_CLASSES:]:
        groups.append(others)
        labels.append(f"{len(others)} others")
    members = [*groups, [len(names)]]
    counts = np.array(
        [[evaluation.confusion[np.ix_(a, b)].sum() for b in members] for a in members]
    )
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts).tolist():
        ink = "white" if shares[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=ink, size=8)
    axes.set_xticks(range(len(members)), [*labels, "missed"], rotation=90)
    axes.set_yticks(range(len(members)), [*labels, "false alarm"])
    axes.set(xlabel="detected as", ylabel="annotated as")
    axes.set_title(
        f"Confusion at conf {evaluation.best.conf or 0:g}, shaded by the share of each row"
    )


def _text(name: str) -> str:
    """Keep a name from being read as mathematics, or from crowding the plot out."""
    return name[:24].replace("$", r"\$")
