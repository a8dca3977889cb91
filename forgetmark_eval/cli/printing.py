"""Results on stdout: a table for people, or one JSON object for programs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import click

import forgetmark_eval as api
from forgetmark_eval.files.sheets import Reportable

json_flag = click.option(
    "--json",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, wanted: context.meta.update(json=wanted),
    help="Print one JSON object instead of a table.",
)


def show(data: Any, *lines: str) -> None:
    """Print `data` if the command was given --json, and otherwise the `lines`."""
    wants_json = (context := click.get_current_context(silent=True)) and context.meta["json"]
    click.echo(json.dumps(data, indent=2, allow_nan=False) if wants_json else "\n".join(lines))


def table(rows: Iterable[Sequence[object]]) -> str:
    """The first row is the header. Columns are never cut or wrapped, so that figures can be copied."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    header, *body = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)
    return "\n".join([click.style(header, bold=True), *body])


def verdict_table(subject: str, results: Mapping[str, api.Verification], *, corrected: bool = False) -> str:
    rows = [
        (name, percent(result.fsr), percent(result.control_fsr), p_value(result.p_value), result.verdict)
        for name, result in results.items()
    ]
    return table(
        [(subject, "FSR", "Control FSR", f"p-value x {len(rows)}" if corrected else "p-value", "Verdict"), *rows]
    )


def show_result(result: Reportable, omit: set[str] | None = None, ending: Sequence[str] = ()) -> None:
    sheets, lines = [sheet for sheet in result.sheets() if sheet.rows], []
    for sheet in sheets:
        title = [sheet.title] if len(sheets) > 1 else []
        lines += [*title, table([sheet.header, *sheet.text_rows()]), ""]
    show(result.model_dump(mode="json", exclude=omit), *lines, *result.notes, *ending)


def fail_check(message: str, *, decided: bool = True) -> NoReturn:
    """Status 3 for a limit that is exceeded, and 4 if the sample cannot tell. 1 and 2 are errors and wrong usage."""
    click.echo(message, err=True)
    raise click.exceptions.Exit(3 if decided else 4)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def p_value(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"
