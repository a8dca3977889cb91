"""The command that turns results into a page."""

from pathlib import Path

import click

import forgetmark_eval as api
from forgetmark_eval.cli.options import PATH, json_flag
from forgetmark_eval.cli.printing import print_json


@click.command()
@click.argument("folder", type=PATH)
@json_flag
def report(folder: Path, as_json: bool) -> None:
    """Write one HTML page for the results in FOLDER."""
    page = api.write_report(folder)
    if as_json:
        print_json({"report": str(page)})
    else:
        click.echo(f"Wrote {page}. Its figures and tables are in a folder called report, beside each result.")


COMMANDS = (report,)
