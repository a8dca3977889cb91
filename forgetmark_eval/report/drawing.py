"""What the figures and the pages share."""

import base64
import io
import math
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from forgetmark_eval.files.writing import write_text

# Without parse_math, a dollar sign in a user's name for a stage would be read as a formula.
STYLE: Any = {
    "text.parse_math": False,
    "savefig.dpi": 130,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Drawing(NamedTuple):
    title: str
    caption: str
    figure: Figure


def panels(count: int, columns: int = 3) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(3.4 * columns + 0.4, 2.9 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def log_axis(axes: Axes, which: str) -> None:
    """The default labels of a log axis are formulas."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def as_png(figure: Figure) -> str:
    """In base64, so that a page needs no other file."""
    figure.savefig(image := io.BytesIO(), format="png")
    return base64.b64encode(image.getvalue()).decode()


def render(template: str, page: Path, *, private: bool = False, **values: Any) -> Path:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(
        page,
        environment.from_string(files(__package__).joinpath(template).read_text("utf-8")).render(values),
        private=private,
    )
    return page
