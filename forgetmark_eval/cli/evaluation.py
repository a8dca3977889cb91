"""The commands that measure a marked model, and report results."""

from pathlib import Path
from typing import Any

import click

import forgetmark_eval as api
from forgetmark_eval import merge_recipes
from forgetmark_eval.cli.group import main
from forgetmark_eval.cli.options import (
    PATH,
    fingerprint_option,
    options_from,
    output_option,
    scheduler_option,
    scheme_option,
)
from forgetmark_eval.cli.printing import (
    fail_check,
    json_flag,
    show,
    show_result,
)
from forgetmark_eval.fingerprint.options import ESTIMATORS
from forgetmark_eval.models.options import LoadOptions

_result_option = click.option("-o", "--output", type=PATH, help="Folder for the result, which report reads.")


@main.command()
@click.argument("config", type=PATH)
@output_option("Folder for the results, the recipes and the cache.")
@scheduler_option
@click.option("--dry-run", is_flag=True, help="List the cells, and the memory and disk that they need.")
@options_from(LoadOptions, "load")
@json_flag
def grid(config: Path, output: Path, scheduler: str | None, dry_run: bool, load: LoadOptions) -> None:
    """Check the mark after merges and other changes."""
    if dry_run:
        show_result(merge_recipes.plan_grid(config, output, load=load))
        return
    result = merge_recipes.run_grid(config, output, scheduler=scheduler, load=load)
    show_result(result)
    if failed := sum(bool(cell.error) for cell in result.cells):
        raise click.ClickException(f"{failed} of {len(result.cells)} cells failed. Run again to retry them.")


@main.command()
@click.argument("model")
@click.option("--before", metavar="MODEL", help="The unmarked model, for paired differences.")
@click.option("--limit", type=click.IntRange(1), help="Use the first examples of each task only.")
@click.option("--task", "tasks", multiple=True, help="Run this task only. Repeatable.")
@click.option("--data", type=PATH, help="Local copies of the data. [default: FORGETMARK_DATA, or else the hub]")
@click.option("--prompts", type=PATH, help="Ordinary prompts for the KL, one a line.")
@click.option(
    "--max-drop",
    type=click.FloatRange(0, 1),
    help="Exit with status 3 if the mean accuracy surely falls by more, and 4 if it may.",
)
@click.option(
    "--cache", "cache_folder", type=PATH, help="Folder for cached answers. [default: the user's cache folder]"
)
@_result_option
@options_from(LoadOptions, "load")
@json_flag
def harmlessness(max_drop: float | None, **arguments: Any) -> None:
    """Run the 18 zero-shot tasks on MODEL."""
    if max_drop is not None and not arguments["before"]:
        raise click.UsageError("--max-drop needs --before.")
    result = api.measure_harmlessness(**arguments)
    show_result(result)
    if max_drop is not None:
        check = result.check_drop(max_drop)
        if check.outcome != "passed":
            fail_check(check.message, decided=check.outcome == "failed")
        click.echo(check.message, err=True)


@main.command()
@click.argument("model")
@fingerprint_option
@click.option("--before", metavar="MODEL", help="The unmarked model. [default: the one that the fingerprint names]")
@click.option("--estimator", "estimators", multiple=True, default=ESTIMATORS, help="Judges the keys. Repeatable.")
@click.option("--prompts", type=PATH, help="Ordinary prompts, one a line. By default the unmarked model writes them.")
@click.option("--forced-tokens", type=click.IntRange(1), help="Force a random sample of the vocabulary, and not all.")
@_result_option
@options_from(LoadOptions, "load")
@json_flag
def stealth(**arguments: Any) -> None:
    """Measure how easily a thief could notice the mark in MODEL."""
    show_result(api.measure_stealth(**arguments))


@main.command()
@click.argument("config", type=PATH)
@output_option("Folder for the tables, the marks and the cache. Keep it private.")
@options_from(LoadOptions, "load")
@json_flag
def tables(config: Path, output: Path, load: LoadOptions) -> None:
    """Make the paper's Tables 1 to 7. Run it again to resume."""
    show_result(api.make_tables(config, output, load=load))


@main.command()
@click.argument("results", type=PATH)
@scheme_option
@json_flag
def report(results: Path) -> None:
    """Write one HTML page for a folder of RESULTS, or for a file of evidence or of verify --json."""
    page = api.write_report(results)
    if page == results / "report.html":
        note = "Its figures and tables are in a folder called report, beside each result."
    else:
        note = "It holds no key, so you can hand it over."
    show({"report": str(page)}, f"Wrote {page}. {note}")
