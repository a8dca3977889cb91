"""One self-contained HTML page for a folder of results, with its figures as PNG and its tables as CSV."""

import base64
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl

from forgetmark_eval.audits.results import Audit
from forgetmark_eval.audits.unlearning.ledger import Cascade
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.reading import load_result, read_json_values
from forgetmark_eval.files.writing import atomic_file, write_text
from forgetmark_eval.harmlessness.results import Harmlessness
from forgetmark_eval.merge_recipes.grid.results import Grid
from forgetmark_eval.paper.results import PaperTables
from forgetmark_eval.report.audit_figures import audit_figures
from forgetmark_eval.report.conclusion import conclusion_of
from forgetmark_eval.report.drawing import STYLE, Drawing, as_png, render
from forgetmark_eval.report.grid_figures import grid_figures
from forgetmark_eval.report.handover import is_finding, write_handover
from forgetmark_eval.report.harmlessness_figures import harmlessness_figures
from forgetmark_eval.schema import Record
from forgetmark_eval.stealth.results import Stealth


class _Kind(NamedTuple):
    title: str
    record: type[Record]
    draw: Callable[[Any], Iterable[Drawing]] = lambda _: ()


_KINDS = {
    "grid.json": _Kind("Robustness", Grid, grid_figures),
    "harmlessness.json": _Kind("Harmlessness", Harmlessness, harmlessness_figures),
    "stealth.json": _Kind("Stealth", Stealth),
    "tables.json": _Kind("The paper's tables", PaperTables),
    "cascade.json": _Kind("Cascade", Cascade),
    "audit.json": _Kind("Deletion audit", Audit, audit_figures),
}


@mpl.rc_context(STYLE)
def write_report(folder: Path | str) -> Path:
    """Report the results in `folder` and in the folders directly inside it. Returns the page's path.

    `folder` may also be a file of evidence or of `verify --json`, which gets a page to hand over beside it.
    """
    folder = Path(folder)
    if not folder.is_dir():
        return write_handover(folder)
    places = [(f"{depth}{name}", kind) for name, kind in _KINDS.items() for depth in ("", "*/")]
    if found := [(path, kind) for pattern, kind in places for path in sorted(folder.glob(pattern))]:
        sections = [_section(*one, folder) for one in found]
        names_records = any(one["conclusion"] and one["conclusion"]["at_risk"].rows for one in sections)
        return render("page.html.jinja", folder / "report.html", private=names_records, sections=sections)
    findings = [path for path in folder.glob("*.json") if path.stat().st_size and is_finding(read_json_values(path)[0])]
    if len(findings) == 1:
        return write_handover(findings[0])
    if findings:
        raise ForgetMarkError(f"{folder} holds {len(findings)} checks, and each has a page of its own. Name one file.")
    raise ForgetMarkError(
        f"{folder} holds none of {', '.join(_KINDS)}. Name the output folder of a finished run, or one file of "
        "evidence or of verify --json."
    )


def _section(path: Path, kind: _Kind, folder: Path) -> dict[str, Any]:
    result: Any = load_result(kind.record, path)
    place = "" if path.parent == folder else path.parent.name

    def beside(title: str, suffix: str) -> Path:
        return path.parent / "report" / (re.sub(r"\W+", "-", f"{path.stem} {title}".lower())[:120] + suffix)

    sheets = [sheet for sheet in result.sheets() if sheet.rows]
    for sheet in sheets:
        write_text(beside(sheet.title, ".csv"), sheet.as_csv())
    images = []
    for drawing in kind.draw(result):
        images.append((drawing, image := as_png(drawing.figure)))
        with atomic_file(beside(drawing.title, ".png")) as draft:
            draft.write_bytes(base64.b64decode(image))
    title = f"{kind.title}: {place}" if place else kind.title
    conclusion = conclusion_of(result, path.parent) if isinstance(result, Audit) else None
    return {"title": title, "conclusion": conclusion, "notes": result.notes, "images": images, "sheets": sheets}
