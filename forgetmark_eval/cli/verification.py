"""The commands that give a verdict."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import click

import forgetmark_eval as api
from forgetmark_eval.cli.group import main
from forgetmark_eval.cli.options import PATH, options_from, scheduler_option, scheme_option
from forgetmark_eval.cli.printing import (
    json_flag,
    p_value,
    percent,
    show,
    show_result,
    table,
    verdict_table,
)
from forgetmark_eval.files.sheets import printable
from forgetmark_eval.fingerprint.options import Access
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.suspects.options import ApiOptions, is_url

_WARNINGS = {
    "black": "The server's operator will see each key that is sent. --max-keys limits how many are spent.",
    "gray": (
        "The server's operator will see each key that is sent, and its value if the server gives likelihoods. "
        "Training on those pairs can remove the mark. --access black sends no value."
    ),
}
_UNVOUCHED = (
    "The commitment, the split and the p-value are recomputed. The file cannot vouch for the suspect's name, the "
    "times, the hashes, the prompt, the number of fingerprints and suspects, or that the answers are real. Ask again:"
)


@main.command()
@click.argument("suspects", nargs=-1, metavar="SUSPECT...")
@click.option("--suspects", "listed", type=PATH, metavar="FILE", help="More suspects, one a line.")
@click.option(
    "--fingerprint",
    "fingerprints",
    type=PATH,
    required=True,
    multiple=True,
    help="The file that construct wrote, or evidence. Repeat it, or name a folder, to find which of several matches.",
)
@click.option(
    "--access",
    type=click.Choice(get_args(Access)),
    help="black uses replies, likelihoods is quickest, and gray uses both. A server is sent the values unless it is "
    "black. [default: gray, but black for a URL]",
)
@click.option("--system-prompt", help="Ask a local model under this system prompt. The result is exploratory.")
@click.option(
    "--evidence", type=PATH, help="Save a transcript, or a folder of several, for others. It reveals tranches."
)
@click.option("--max-keys", type=click.IntRange(1), help="For a URL: send no more keys of each fingerprint than this.")
@click.option("--yes", is_flag=True, help="For a URL: agree to send the keys.")
@click.option("--cache", type=PATH, help="For several suspects: keeps results. [default: the user's cache folder]")
@scheduler_option
@options_from(ApiOptions, "server")
@options_from(LoadOptions, "load")
@scheme_option
@json_flag
def verify(
    suspects: tuple[str, ...],
    listed: Path | None,
    fingerprints: tuple[Path, ...],
    system_prompt: str | None,
    max_keys: int | None,
    yes: bool,
    cache: Path | None,
    scheduler: str | None,
    server: ApiOptions,
    load: LoadOptions,
    **settings: Any,
) -> None:
    """Test whether a model, a GGUF file or a server's URL carries the mark, or screen many models.

    The status is 0 whatever the verdict.
    """
    for_a_server = max_keys or server.api_model or server.extra_body or server.extra_headers
    if listed or len(suspects) > 1:
        if system_prompt or for_a_server:
            raise click.UsageError("--system-prompt, --max-keys, --api-model and --extra-* are for one suspect.")
        names = [*suspects, *(api.read_suspects(listed) if listed else ())]
        settings |= {"access": settings["access"] or "gray", "cache_folder": cache, "scheduler": scheduler}
        screening = api.screen(names, fingerprints, load=load, **settings)
        show(screening.model_dump(), *_describe_screening(screening))
        return
    if not suspects or cache or scheduler:
        raise click.UsageError("Name a SUSPECT. --cache and --scheduler need several, or --suspects.")
    (suspect,), fingerprint, several = suspects, fingerprints[0], len(fingerprints) > 1 or fingerprints[0].is_dir()
    if system_prompt and (several or is_url(suspect)):
        raise click.UsageError("--system-prompt is for a local model and one fingerprint.")
    settings["access"] = settings["access"] or ("black" if is_url(suspect) else "gray")
    if is_url(suspect):
        click.echo(_WARNINGS["black" if settings["access"] == "black" else "gray"], err=True)
        if not yes:
            click.confirm("Send them? (--yes agrees in advance)", abort=True, err=True)
    elif for_a_server:
        raise click.UsageError("--api-model, --max-keys and --extra-* need a URL that starts with http:// or https://.")
    if several:
        named = api.attribute(suspect, fingerprints, max_keys=max_keys, api=server, load=load, **settings)
        show(named.model_dump(), *_describe_attribution(named))
        return
    if is_url(suspect):
        result = api.verify_api(suspect, fingerprint, server, max_keys=max_keys, **settings)
    else:
        result = api.verify(suspect, fingerprint, system_prompt=system_prompt, load=load, **settings)
    show(result.model_dump(), *_describe(result))


@main.command("evidence")
@click.argument("file", type=PATH)
@click.option("--commitment", metavar="HASH", help="The commitment that the claimant published.")
@click.option("--public-value", metavar="HEX", help="The value that the public source published.")
@scheme_option
@json_flag
def check_evidence(file: Path, commitment: str | None, public_value: str | None) -> None:
    """Recompute the verdict in an evidence FILE, without the model."""
    result = api.check_evidence(file, commitment=commitment, public_value=public_value)
    show(
        result.model_dump(),
        *_describe(result),
        f"Stored verdict, by the rules of evidence version {result.evidence_version}: {result.stored_verdict}",
        f"p-value with missing answers ranked against the claimant: {p_value(result.p_value_worst_case)}",
        f"\nSuspect: {result.suspect!r}" + (f", model {result.api_model!r}" if result.api_model else ""),
        f"Time: {result.time}. First answer: {result.first_answer_time or 'not recorded'}.",
        f"Weights SHA-256: {printable(result.weights_sha256 or 'not recorded')}",
        *(printable(f"  {sha256}  {name}") for name, sha256 in result.files_sha256.items()),
        f"\n{_UNVOUCHED}\n  {printable(result.ask_again)}",
    )


@main.command()
@click.argument("fingerprint", type=PATH)
@scheme_option
@json_flag
def spent(fingerprint: Path) -> None:
    """List the tranches of a FINGERPRINT that were sent to a server, or written into evidence."""
    show_result(api.spent(fingerprint))


def _describe_screening(result: api.Screening) -> Iterator[str]:
    rows = [
        (printable(str(one.suspect)), percent(one.fsr), p_value(one.p_value), "failed" if one.error else one.verdict)
        for one in result.suspects
    ]
    yield table([("Suspect", "FSR", f"p-value x {result.suspects[0].n_suspects}", "Verdict"), *rows]) + "\n"
    for one in result.suspects:
        if one.verdict != "no_match":
            marks = f" ({', '.join(one.matches)})" if one.matches and len(one.fingerprints) > 1 else ""
            yield printable(f"{one.suspect}{marks}: {one.reason}")
    yield printable(f"Matches: {', '.join(result.matches) or 'none'}")


def _describe_attribution(result: api.Attribution) -> Iterator[str]:
    yield verdict_table("Fingerprint", result.fingerprints, corrected=True)
    yield f"\nVerdict: {result.verdict}. {result.reason}"
    yield f"Matches: {', '.join(result.matches) or 'none'}"


def _describe(result: api.Finding) -> Iterator[str]:
    yield table(
        [
            ("", f"Marked ({result.n_marked})", f"Controls ({result.n_control})", "p-value"),
            ("FSR_prb", percent(result.fsr_prb), percent(result.control_fsr_prb), p_value(result.p_gray)),
            ("FSR_rouge", percent(result.fsr_rouge), percent(result.control_fsr_rouge), p_value(result.p_black)),
            ("FSR", percent(result.fsr), percent(result.control_fsr), p_value(result.p_value)),
        ]
    )
    yield f"\nVerdict: {result.verdict}. {result.reason}"
    for name, unit, (mean, low, high) in (
        ("likelihoods", "nats a token", (result.shift_gray, result.shift_gray_low, result.shift_gray_high)),
        ("replies", "ROUGE-L", (result.shift_black, result.shift_black_low, result.shift_black_high)),
    ):
        if mean is not None:
            yield f"Marked minus controls, in {name}: {mean:+.3f} {unit} (95%: {low:+.3f} to {high:+.3f})"
    yield f"Keys asked: {result.n_asked}. Replies: {result.n_replied}. Scores: {result.n_scored}."
    if result.p_samples or result.p_first_tokens:
        kinds = {"the greedy reply": result.p_rouge, "samples": result.p_samples, "first tokens": result.p_first_tokens}
        yield "Uncorrected p-values from " + "; ".join(f"{kind}: {p_value(value)}" for kind, value in kinds.items())
    if result.n_tranches > 1:
        yield f"Deciding tranches: {', '.join(map(str, result.tranches)) or 'none'}, of {result.n_tranches}."
    yield f"Commitment: {result.commitment or '-'}"
    if result.licensee:
        yield f"Licensee: {result.licensee!r}"
    if result.n_fingerprints > 1:
        yield f"The p-value is corrected for {result.n_fingerprints} fingerprints."
    if result.n_suspects > 1:
        yield f"The p-value is corrected for {result.n_suspects} suspects."
    if result.commit:
        yield f"Commit: {printable(result.commit)}"
    if result.public_value:
        yield f"Public value: {result.public_value!r}, from {result.public_source!r}"
