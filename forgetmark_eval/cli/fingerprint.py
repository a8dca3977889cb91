"""The commands of a model's owner."""

from pathlib import Path

import click

import forgetmark_eval as api
from forgetmark_eval.cli.options import PATH, json_flag, options_from, output_option
from forgetmark_eval.cli.printing import p_value, percent, print_json, print_table
from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions, KeyOptions
from forgetmark_eval.models.options import ApiOptions, LoadOptions, is_url

fingerprint_option = click.option("--fingerprint", type=PATH, required=True, help="The file that construct wrote.")


@click.command()
@output_option("Folder for the fingerprint and the marked model.", "runs/demo")
@options_from(LoadOptions, "load")
@json_flag
def demo(output: Path, load: LoadOptions, as_json: bool) -> None:
    """Mark a small model, then verify it and two unmarked ones."""
    results = api.run_demo(output, load=load)
    if as_json:
        print_json({name: result.model_dump() for name, result in results.items()})
        return
    rows = [
        (name, percent(result.fsr), percent(result.control_fsr), p_value(result.p_value), result.verdict)
        for name, result in results.items()
    ]
    print_table([("Suspect", "FSR", "Control FSR", "p-value", "Verdict"), *rows])


@click.command()
@click.option(
    "--assistant", required=True, metavar="MODEL", help="The model, or a server's URL, that writes the questions."
)
@output_option("File to write, one key a line.", "keys.jsonl")
@options_from(KeyOptions, "options")
@options_from(LoadOptions, "load")
@options_from(ApiOptions, "server")
@json_flag
def keys(
    assistant: str, output: Path, options: KeyOptions, load: LoadOptions, server: ApiOptions, as_json: bool
) -> None:
    """Write and screen a secret pool of questions."""
    if is_url(assistant):
        click.echo("The server's operator will know every key that it writes.", err=True)
    written = api.write_keys(assistant, output, options=options, load=load, api=server)
    if as_json:
        print_json({"keys": str(output), "count": len(written)})
    else:
        click.echo(f"Wrote {len(written)} keys to {output}. Delete any line that you would not want forgotten.")


@click.command()
@click.argument("model")
@click.option("--keys", "pool", type=PATH, help="Plain text, JSON or JSON Lines. By default MODEL writes a pool.")
@click.option("--reference", "references", multiple=True, metavar="MODEL", help="A public relative. Repeatable.")
@output_option("File to write. It is never overwritten.", "fingerprint.json")
@options_from(ConstructOptions, "options")
@options_from(LoadOptions, "load")
@json_flag
def construct(
    model: str,
    pool: Path | None,
    references: tuple[str, ...],
    output: Path,
    options: ConstructOptions,
    load: LoadOptions,
    as_json: bool,
) -> None:
    """Select pairs for MODEL, and split them into marked and controls."""
    made = api.construct(model, output, keys=pool, references=references, options=options, load=load)
    commitment, marked, controls = made.commitment, made.marked.count(True), made.marked.count(False)
    if as_json:
        print_json({"fingerprint": str(output), "n_marked": marked, "n_control": controls, "commitment": commitment})
    elif options.public_source:
        click.echo(f"Wrote a draft of {2 * options.n} pairs to {output}. Publish this commitment now: {commitment}")
        click.echo("When the public value has appeared, give it to forgetmark seal.")
    else:
        click.echo(f"Wrote {marked} marked and {controls} control pairs to {output}. Keep it secret, and back it up.")
        click.echo(f"Publish this commitment before you release the model: {commitment}")


@click.command()
@click.argument("model")
@fingerprint_option
@click.option("--retention", type=PATH, help="Alpaca, chat or prompt/response data. By default MODEL writes its own.")
@output_option("Folder for the marked model.")
@options_from(EmbedOptions, "options")
@options_from(LoadOptions, "load")
@json_flag
def embed(
    model: str,
    fingerprint: Path,
    retention: Path | None,
    output: Path,
    options: EmbedOptions,
    load: LoadOptions,
    as_json: bool,
) -> None:
    """Make MODEL forget the marked pairs. Run it again to resume."""
    result = api.embed(model, fingerprint, output, retention=retention, options=options, load=load)
    if as_json:
        print_json(result.model_dump())
        return
    click.echo(f"The mark is in after {result.steps} steps.")
    if result.fsr_prb is not None:
        click.echo(f"FSR_prb: {percent(result.fsr_prb)} on marked pairs, {percent(result.control_fsr_prb)} on controls")
    click.echo(f"Marked model, to release: {result.model}\nAdapter, to keep private: {result.adapter}")


@click.command()
@click.argument("draft", type=PATH)
@click.option("--public-value", required=True, metavar="HEX", help="What the draft's public source published.")
@output_option("File to write. It is never overwritten.")
@json_flag
def seal(draft: Path, public_value: str, output: Path, as_json: bool) -> None:
    """Draw the split of a DRAFT from a public random value."""
    commitment = api.seal(draft, public_value, output).commitment
    if as_json:
        print_json({"fingerprint": str(output), "commitment": commitment})
    else:
        click.echo(f"Wrote {output}. Keep it and the draft secret, and back it up.")


COMMANDS = (demo, keys, construct, seal, embed)
