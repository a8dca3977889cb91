"""The commands of a provider and an auditor."""

from pathlib import Path
from typing import Any

import click

from forgetmark_eval import audits
from forgetmark_eval.cli.options import PATH, json_flag, options_from, output_option, scheduler_option
from forgetmark_eval.cli.printing import fail_check, print_result
from forgetmark_eval.models.options import LoadOptions

_fail_above = click.option(
    "--fail-above", type=click.FloatRange(0, 1), metavar="AUC", help="Exit with status 3 if any attack's AUC is higher."
)


@click.command()
@click.argument("config", type=PATH)
@output_option("Folder for the published stages.")
@options_from(LoadOptions, "load")
@json_flag
def cascade(config: Path, output: Path, load: LoadOptions, as_json: bool) -> None:
    """Serve deletion requests. Add requests and run again to continue."""
    print_result(audits.run_cascade(config, output, load=load), as_json)


@click.group()
def audit() -> None:
    """Measure what a sequence of unlearned models leaks."""


@audit.command()
@click.argument("config", type=PATH)
@output_option("Folder for the scores and the result.")
@click.option("--cache", type=PATH, help="Folder for finished shadows, which audits may share. [default: OUTPUT/cache]")
@scheduler_option
@_fail_above
@options_from(LoadOptions, "load")
@json_flag
def run(
    config: Path,
    output: Path,
    cache: Path | None,
    scheduler: str | None,
    fail_above: float | None,
    load: LoadOptions,
    as_json: bool,
) -> None:
    """Train shadow models, score every stage, and audit."""
    _finish(audits.run_audit(config, output, cache=cache, scheduler=scheduler, load=load), fail_above, as_json)


@audit.command()
@click.argument("files", nargs=-1, required=True, type=PATH)
@click.option("--target", "targets", required=True, multiple=True, help="The audited model. Several take turns.")
@click.option("--fit", type=click.Choice(["shrunk", "pooled", "per-example"]), default="shrunk", help="The Gaussians.")
@click.option("-o", "--output", type=PATH, help="Folder for the result and each example's risk.")
@_fail_above
@json_flag
def scores(
    files: tuple[Path, ...],
    targets: tuple[str, ...],
    fit: Any,
    output: Path | None,
    fail_above: float | None,
    as_json: bool,
) -> None:
    """Audit tables of scores, or lm-eval's logged samples."""
    result = audits.audit_scores(files, targets, fit=fit)
    if output:
        audits.save_audit(result, output)
    _finish(result, fail_above, as_json)


@audit.command()
@output_option("Folder for the data, the config and the result.", "runs/audit-example")
@options_from(LoadOptions, "load")
@json_flag
def example(output: Path, load: LoadOptions, as_json: bool) -> None:
    """Run a small audit on generated data."""
    _finish(audits.run_audit(audits.write_example(output), output, load=load), None, as_json)


def _finish(result: "audits.Audit", fail_above: float | None, as_json: bool) -> None:
    print_result(result, as_json, omit={"plots"})
    if fail_above is not None and result.highest_auc > fail_above:
        fail_check(f"The highest AUC, {result.highest_auc:.4f}, is above {fail_above}.")


COMMANDS = (cascade, audit)
