"""The commands of a provider and an auditor."""

import os
from pathlib import Path
from typing import Any

import click

import forgetmark_eval as api
from forgetmark_eval import audits
from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.cli.group import main
from forgetmark_eval.cli.options import PATH, json_or_file, options_from, output_option, scheduler_option
from forgetmark_eval.cli.printing import fail_check, json_flag, show, show_result
from forgetmark_eval.files.sheets import printable
from forgetmark_eval.models.options import LoadOptions

_IMPORT_BYTES = 2**29
_fail_above = click.option(
    "--fail-above",
    type=click.FloatRange(0.5, 1),
    metavar="AUC",
    help="Exit with status 3 if an attack's AUC is surely above this or below 1 minus this, 0 if all are surely "
    "between, and 4 otherwise.",
)

_columns = click.option(
    "--columns",
    type=json_or_file,
    callback=lambda _, __, names: names and audits.Columns.parse(names, source="Bad option: columns"),
    help='The fields, if they have unusual names: {"prompt": "q", "response": "a"} or {"text": "t", "label": "l"}.',
)


@main.command()
@click.argument("config", type=PATH)
@output_option("Folder for the published stages.")
@options_from(LoadOptions, "load")
@json_flag
def cascade(config: Path, output: Path, load: LoadOptions) -> None:
    """Serve deletion requests. Add requests and run again to continue."""
    result = audits.run_cascade(config, output, load=load)
    show_result(result)
    if names := [stage.name for stage in result.stages if stage.mechanism in stage.over_capacity]:
        fail_check(
            f"No mechanism had the capacity for {', '.join(names)}. Unlearn more gently, add retrain to the "
            "mechanisms or raise max_accuracy_drop, and run again with another output."
        )


@main.group()
def audit() -> None:
    """Measure what a sequence of unlearned models leaks."""


@audit.command()
@click.argument("releases", nargs=-1, required=True, metavar="RELEASE...")
@click.option(
    "--forget",
    multiple=True,
    metavar="FILE",
    help="The deleted records: JSON Lines, CSV, Parquet or a hub data set as NAME:SUBSET:SPLIT. "
    "Give it once, or once for each release.",
)
@click.option("--unseen", metavar="FILE", help="Records from the same pool that were never trained on.")
@click.option("--canaries", type=PATH, help="The folder that audit canaries wrote, in place of --forget and --unseen.")
@click.option("--base", metavar="MODEL", help="The model before fine-tuning. It makes the attacks far stronger.")
@click.option("--before", metavar="MODEL", help="The model before any deletion. It never counts as a leak.")
@click.option("--retrained", metavar="MODEL", help="A model that was fine-tuned without the deleted records.")
@output_option("Folder for the result and the report.")
@_columns
@options_from(Prompting, "prompting")
@_fail_above
@options_from(LoadOptions, "load")
@json_flag
def releases(**arguments: Any) -> None:
    """Audit any unlearned models or adapters, oldest first. It trains nothing."""
    _finish(audits.audit_releases(**arguments), arguments["output"])


@audit.command()
@click.argument("pool")
@output_option("New folder for the records to plant, and the secret coins.")
@click.option("--count", type=int, help="Toss a coin for this many random records. [default: all]")
@_columns
@json_flag
def canaries(output: Path, **arguments: Any) -> None:
    """Choose records of POOL by secret coins, to train on and then delete."""
    chosen = audits.choose_canaries(output=output, **arguments).canaries
    planted, path = sum(canary.planted for canary in chosen), output / "forget.jsonl"
    show(
        {"count": len(chosen), "planted": planted, "forget": str(path)},
        f"The coins chose {planted} of {len(chosen)} records. Train on {path} and on no others of the pool, and then "
        f"delete them. Audit the releases with: forgetmark audit releases RELEASE... --canaries {output}",
    )


@audit.command()
@click.argument("config", type=PATH)
@output_option("Folder for the scores, the result and the report.")
@click.option("--cache", type=PATH, help="Folder for finished shadows, which audits may share. [default: OUTPUT/cache]")
@scheduler_option
@_fail_above
@options_from(LoadOptions, "load")
@json_flag
def run(**arguments: Any) -> None:
    """Train shadow models, score every stage, and audit."""
    _finish(audits.run_audit(**arguments), arguments["output"])


@audit.command()
@click.argument("files", nargs=-1, required=True, type=PATH)
@click.option("--target", required=True, multiple=True, help="The audited model. Several take turns.")
@click.option(
    "--stages",
    multiple=True,
    metavar="A,B,...",
    help="Every stage, oldest first. Repeat the option if names hold commas. [default: as they first appear]",
)
@click.option("--fit", type=click.Choice(["shrunk", "pooled", "per-example"]), default="shrunk", help="The Gaussians.")
@click.option("-o", "--output", type=PATH, help="Folder for the result and each example's risk.")
@_fail_above
@json_flag
def scores(files: tuple[Path, ...], stages: tuple[str, ...], output: Path | None, **attack: Any) -> None:
    """Audit tables of scores, or lm-eval's logged samples."""
    # SciPy's OpenBLAS retries for ever if it loads with too little memory. It wants more for each thread, and our
    # matrices are too narrow to gain from threads. So take one, and raise MemoryError first.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    bytes(_IMPORT_BYTES)
    order = stages[0].split(",") if len(stages) == 1 else stages or None
    result = audits.audit_scores(files, stages=order, **attack)
    if output:
        audits.save_audit(result, output)
    _finish(result)


@audit.command()
@output_option("Folder for the data, the config and the result.", "runs/audit-example")
@options_from(LoadOptions, "load")
@json_flag
def example(output: Path, load: LoadOptions) -> None:
    """Run a small audit on generated data."""
    _finish(audits.run_audit(audits.write_example(output), output, load=load), output)


def _finish(result: audits.Audit, to_report: Path | None = None) -> None:
    page = [f"Report: {api.write_report(to_report)}"] if to_report else []
    show_result(
        result, omit={"plots"}, ending=["", f"Verdict: {result.verdict}. {printable(str(result.reason))}", *page]
    )
    if result.gate and result.gate.outcome != "pass":
        fail_check(result.gate.reason, decided=result.gate.outcome == "fail")
