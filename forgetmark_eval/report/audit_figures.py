"""Each attacker's success, log-log ROC curves, and histograms of the change between stages."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from forgetmark_eval.audits.results import Audit
from forgetmark_eval.report.drawing import Drawing, log_axis, panels

_MOST_PANELS = 12
_LABEL_LENGTH = 50


def audit_figures(audit: Audit) -> Iterator[Drawing]:
    yield _overview(audit)
    pairs = sorted(audit.pairs, key=lambda pair: -pair.excess)[:_MOST_PANELS]
    groups = [pair.name for pair in pairs] or list(audit.stages)
    figure, all_axes = panels(len(groups))
    for axes, title in zip(all_axes, groups, strict=True):
        curves = {name: np.array(points) for name, points in audit.plots.curves[title].items()}
        lowest = min(0.01, *(curve[0, 0] for curve in curves.values()))
        lines = [axes.plot(*curve.T)[0] for curve in curves.values()]
        axes.plot([lowest, 1], [lowest, 1], ":", color="grey")
        log_axis(axes, "x")
        log_axis(axes, "y")
        axes.set(title=title, xlabel="False positive rate", ylabel="True positive rate")
        axes.set(xlim=(lowest, 1), ylim=(lowest, 1))
        axes.legend(lines, ["both" if name == title and pairs else name for name in curves], loc="lower right")
    yield Drawing("ROC curves", "The dotted line is no leak. Pairs with the greatest excess come first.", figure)

    if pairs:
        figure, all_axes = panels(len(pairs))
        for axes, pair in zip(all_axes, pairs, strict=True):
            histogram = audit.plots.deltas[pair.name]
            for label, counts in (("unseen", histogram.unseen), ("forgotten", histogram.forget)):
                axes.stairs(np.array(counts) / sum(counts), histogram.edges, fill=True, alpha=0.5, label=label)
            axes.set(title=pair.name, xlabel="Δ, the later score minus the earlier", ylabel="Share")
            axes.legend()
        yield Drawing(
            "Score changes", "A transition leaks where forgotten and unseen examples move differently.", figure
        )


def _overview(audit: Audit) -> Drawing:
    joint = [(name, result) for name, result in audit.joint().items() if not result.before_deletion]
    shown = [*audit.stages.items(), *sorted(joint, key=lambda pair: -pair[1].auc)[:_MOST_PANELS]]
    figure = Figure(figsize=(7.2, 1.1 + 0.3 * len(shown)), layout="constrained")
    axes, (lows, highs) = figure.add_subplot(), np.array([result.auc_ci for _, result in shown]).T
    axes.axvline(0.5, linestyle=":", color="grey")
    axes.hlines(range(len(shown)), lows, highs)
    axes.plot([result.auc for _, result in shown], range(len(shown)), "o")
    axes.set_yticks(
        range(len(shown)), [name if len(name) < _LABEL_LENGTH else f"…{name[-_LABEL_LENGTH:]}" for name, _ in shown]
    )
    axes.set(xlim=(min(0.4, lows.min()), 1.01), ylim=(len(shown) - 0.5, -0.5), xlabel="Picks the deleted record")
    axes.xaxis.set_major_formatter("{x:.0%}")
    return Drawing(
        "How often an attacker is right",
        "Each row is an attacker who holds those releases, with the 95% range. The dotted line is a guess.",
        figure,
    )
