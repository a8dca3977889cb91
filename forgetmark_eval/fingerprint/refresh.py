"""Mark a later release: with the same fingerprint again, or with fresh keys."""

from collections.abc import Sequence
from pathlib import Path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.files.writing import require_new_folder
from forgetmark_eval.fingerprint.construct.run import construct
from forgetmark_eval.fingerprint.embed.run import Embedding, embed
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions
from forgetmark_eval.fingerprint.verify.verdict import smallest_n
from forgetmark_eval.models.options import LoadOptions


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
    return embed(release, fingerprint, output, retention=retention, options=options, load=load, later_release=True)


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
    """Mark `release` with fresh keys and the settings of `fingerprint`, which goes on verifying earlier releases.

    Args:
        successor: The new fingerprint's file. If it exists, it is only embedded.
        n, keys, references: As in `construct`. N and the references are by default the old ones.
        output, retention, options, load: As in `embed`.
    """
    old, successor = load_fingerprint(fingerprint), Path(successor)
    if old.terms is None or not old.method.has_controls:
        raise ForgetMarkError("Only a fingerprint with controls can be rotated. Make a new one with construct.")
    old.require_whole()
    require_new_folder(Path(output).resolve())
    if retention:
        read_dialogues(retention)
    if not successor.exists() and not old.terms.public_source:
        settings = old.terms.model_dump(include={"alpha", "reply_tokens", "selection", "scheme"})
        # It will be tried together with the old one.
        settings["n"] = max(sum(old.marked), smallest_n(old.terms.alpha / 2)) if n is None else n
        relatives = references or [reference.name for reference in old.terms.references]
        inherited = ConstructOptions.parse(settings, source="Bad option")
        construct(release, successor, keys=keys, references=relatives, succeeds=old, options=inherited, load=load)
    new = load_fingerprint(successor) if successor.exists() else None
    if new is None or (old.public_value and not new.public_value):
        raise ForgetMarkError(
            "The old split came from a public value, and the new one needs a later value. "
            f"Make {successor} with construct --succeeds --public-source and seal, then run this again."
        )
    if new.licensee != old.licensee or dict(new.pairs).keys() & dict(old.pairs) or n not in (None, sum(new.marked)):
        raise ForgetMarkError(f"{successor} exists, and has another licensee, another N or old keys. Name a new file.")
    return embed(release, new, output, retention=retention, options=options, load=load)
