"""The commands that make a fingerprint."""

from pathlib import Path
from typing import Any

import click

import forgetmark_eval as api
from forgetmark_eval.cli.group import main
from forgetmark_eval.cli.options import PATH, keys_option, options_from, output_option, reference_option
from forgetmark_eval.cli.printing import (
    json_flag,
    show,
    table,
    verdict_table,
)
from forgetmark_eval.files.sheets import printable
from forgetmark_eval.fingerprint.options import ConstructOptions, KeyOptions
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.suspects.options import ApiOptions, is_url
lazy from forgetmark_eval.demo import VERIFICATION, forgotten_answer, run_demo


@main.command()
@output_option("Folder for the fingerprint and the marked model.", "runs/demo")
@options_from(LoadOptions, "load")
@json_flag
def demo(output: Path, load: LoadOptions) -> None:
    """Mark a small model, then verify it and two unmarked ones."""
    results, row = run_demo(output, load=load), forgotten_answer(output)
    shown = [f"{name + ':':<14}{printable(row[name])}" for name in ("Key", "Reply before", "Reply after") if row]
    lines = [
        "",
        *shown,
        "",
        verdict_table("Suspect", results),
        "",
        f"Report: {api.write_report(output / VERIFICATION)}",
    ]
    show({name: result.model_dump() for name, result in results.items()}, *lines)


@main.command()
@click.option("--assistant", required=True, metavar="MODEL", help="The model, or a server's URL, that writes them.")
@output_option("File to write, one key a line.", "keys.jsonl")
@options_from(KeyOptions, "options")
@options_from(LoadOptions, "load")
@options_from(ApiOptions, "api")
@json_flag
def keys(assistant: str, output: Path, **settings: Any) -> None:
    """Write and screen a secret pool of questions."""
    if is_url(assistant):
        click.echo("The server's operator will know every key that it writes.", err=True)
    count = len(api.write_keys(assistant, output, **settings))
    advice = "Delete any line that you would not want forgotten."
    show({"keys": str(output), "count": count}, f"Wrote {count} keys to {output}. {advice}")


@main.command()
@click.argument("model")
@keys_option
@reference_option
@click.option("--licensee", "licensees", multiple=True, metavar="NAME", help="Write NAME.json in a folder. Repeatable.")
@click.option("--succeeds", type=PATH, help="An earlier fingerprint, whose licensee to keep and whose keys to avoid.")
@click.option("-o", "--output", type=PATH, help="Never overwritten. [default: fingerprint.json, or a folder licensees]")
@options_from(ConstructOptions, "options")
@options_from(LoadOptions, "load")
@json_flag
def construct(
    model: str, licensees: tuple[str, ...], succeeds: Path | None, output: Path | None, **settings: Any
) -> None:
    """Select pairs for MODEL, and split them into marked and controls."""
    if licensees:
        if succeeds:
            raise click.UsageError("--succeeds keeps the licensee. Leave out --licensee.")
        folder = output or Path("licensees")
        _print_licensees(api.construct_licensees(model, licensees, folder, **settings), folder)
        return
    made = api.construct(model, output := output or Path("fingerprint.json"), succeeds=succeeds, **settings)
    commitment, marked, controls = made.commitment, made.marked.count(True), made.marked.count(False)
    data = {"fingerprint": str(output), "n_marked": marked, "n_control": controls, "commitment": commitment}
    if made.is_draft:
        wrote = f"Wrote a draft of {marked + controls} pairs to {output}. Publish this commitment now: {commitment}"
        show(data, wrote, "When the public value has appeared, give it to forgetmark seal.")
    else:
        wrote = f"Wrote {marked} marked and {controls} control pairs to {output}. Keep it secret, and back it up."
        show(data, wrote, f"Publish this commitment before you release the model: {commitment}")


def _print_licensees(made: dict[str, api.Fingerprint], folder: Path) -> None:
    commitments = {name: fingerprint.commitment for name, fingerprint in made.items()}
    lines = [table([("Licensee", "Commitment to publish"), *commitments.items()])]
    lines.append(f"\nWrote a file for each in {folder}. Keep them secret, and back them up.")
    if any(fingerprint.is_draft for fingerprint in made.values()):
        lines.append("They are drafts. When the public value has appeared, seal each into another folder.")
    show({"folder": str(folder), "commitments": commitments}, *lines)


@main.command()
@click.argument("draft", type=PATH)
@click.option("--public-value", required=True, metavar="HEX", help="What the draft's public source published.")
@output_option("File to write. It is never overwritten.")
@json_flag
def seal(draft: Path, public_value: str, output: Path) -> None:
    """Draw the split of a DRAFT from a public random value."""
    data = {"fingerprint": str(output), "commitment": api.seal(draft, public_value, output).commitment}
    show(data, f"Wrote {output}. Keep it and the draft secret, and back it up.")
