"""Mark a later release: with the same fingerprint again, or with fresh keys."""

from collections.abc import Sequence
from pathlib import Path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.construct import construct_all
from forgetmark_eval.fingerprint.embed import Embedding, embed, write_marked
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions
from forgetmark_eval.models.dialogues import read_dialogues
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.writing import require_new_folder


def refresh(
    release: str | Path,
    fingerprint: FingerprintSource,
    output: Path | str,
    *,
    retention: Path | str | None = None,
    options: EmbedOptions | None = None,
    load: LoadOptions | None = None,
) -> Embedding:
    """Bring a faded mark back to full strength. As `embed`, but `release` need not have the target's weights."""
    return write_marked(release, load_fingerprint(fingerprint), output, retention, options, load, is_target=False)


def rotate(
    release: str | Path,
    fingerprint: FingerprintSource,
    successor: Path | str,
    output: Path | str,
    *,
    n: int | None = None,
    keys: Sequence[str] | Path | str | None = None,
    references: Sequence[str] = (),
    retention: Path | str | None = None,
    options: EmbedOptions | None = None,
    load: LoadOptions | None = None,
) -> Embedding:
    """Write `successor`, with fresh keys and the old settings, and embed it. If it exists, it is embedded as it is.

    The old fingerprint is not changed, and goes on verifying the releases that carry it.
    """
    old, successor = load_fingerprint(fingerprint), Path(successor)
    if old.terms is None or old.baseline:
        raise ForgetMarkError("Only a fingerprint with controls can be rotated. Make a new one with construct.")
    require_new_folder(Path(output).resolve())
    if retention:
        read_dialogues(retention)
    if not successor.exists():
        if old.terms.public_source:
            raise ForgetMarkError(
                "The old split came from a public value, and the new one needs a later value. "
                f"Make {successor} with construct --public-source and seal, then run this again."
            )
        settings = old.terms.model_dump(include={"alpha", "reply_tokens", "selection"})
        inherited = ConstructOptions.parse(settings | {"n": sum(old.marked) if n is None else n}, source="Bad option")
        relatives = references or [reference.name for reference in old.terms.references]
        spent = [key for key, _ in old.pairs]
        construct_all(release, {old.terms.licensee: successor}, keys, relatives, inherited, load, spent)
    new = load_fingerprint(successor)
    if new.commitment == old.commitment:
        raise ForgetMarkError(f"{successor} is the old fingerprint. Name a new file for the fresh keys.")
    return embed(release, new, output, retention=retention, options=options, load=load)
