"""The commands that train a mark into a model."""

from pathlib import Path
from typing import Any

import click

import forgetmark_eval as api
from forgetmark_eval.cli.group import main
from forgetmark_eval.cli.options import (
    PATH,
    fingerprint_option,
    keys_option,
    options_from,
    output_option,
    reference_option,
)
from forgetmark_eval.cli.printing import (
    fail_check,
    json_flag,
    percent,
    show,
)
from forgetmark_eval.fingerprint.options import EmbedOptions
from forgetmark_eval.models.options import LoadOptions

_retention_option = click.option(
    "--retention", type=PATH, help="Alpaca, chat or prompt/response data. By default MODEL writes its own."
)


@main.command()
@click.argument("model")
@fingerprint_option
@_retention_option
@output_option("Folder for the marked model.")
@options_from(EmbedOptions, "options")
@options_from(LoadOptions, "load")
@json_flag
def embed(model: str, **arguments: Any) -> None:
    """Make MODEL forget the marked pairs. Run it again to resume."""
    _print_embedding(api.embed(model, **arguments))


@main.command()
@click.argument("model")
@fingerprint_option
@click.option("--rotate", "successor", type=PATH, help="Write a fingerprint with fresh keys here, and embed it.")
@click.option("-n", type=int, help="With --rotate: marked pairs. By default, as many as before.")
@keys_option
@reference_option
@_retention_option
@output_option("Folder for the marked model.")
@options_from(EmbedOptions, "options")
@options_from(LoadOptions, "load")
@json_flag
def refresh(model: str, fingerprint: Path, successor: Path | None, **arguments: Any) -> None:
    """Strengthen the mark in MODEL, a later release, or rotate its keys."""
    if successor is None:
        if {arguments.pop(name) for name in ("n", "keys", "references")} - {None, ()}:
            raise click.UsageError("-n, --keys and --reference need --rotate.")
        _print_embedding(api.refresh(model, fingerprint, **arguments))
        return
    result = api.rotate(model, fingerprint, successor, **arguments)
    keep = f"Keep {successor} secret, and keep {fingerprint} for earlier releases."
    _print_embedding(result, keep, f"Publish this commitment before you release the model: {result.commitment}")


def _print_embedding(result: api.Embedding, *advice: str) -> None:
    lines, use = [result.headline], "to release" if result.verifiable else "for study only"
    if result.fsr_prb is not None:
        lines.append(
            f"FSR_prb: {percent(result.fsr_prb)} on marked pairs, {percent(result.control_fsr_prb)} on controls"
        )
    if effects := result.side_effects:
        shares = map(percent, (effects.changed_ordinary, effects.changed_controls, effects.changed_marked))
        lines += [
            f"KL from the unmarked model on ordinary prompts: {effects.kl:.3f} nats a token",
            "Replies that changed: {} to ordinary prompts, {} to controls, {} to marked keys".format(*shares),
            f"Junk replies to marked keys: {effects.junk_before} before, {effects.junk_after} after",
            f"Each key's reply before and after, to keep secret: {result.keys_table}",
        ]
    lines += [f"Marked model, {use}: {result.model}", f"Adapter, to keep private: {result.adapter}"]
    show(result.model_dump(), *lines, *(advice if result.verifiable else ()))
    if not result.verifiable:
        fail_check("verify would not find this mark. For a model to release, leave out --objective signed.")
