"""Which of several fingerprints does a suspect carry? They may be licensees', or generations of one mark."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.examination import looks_within
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.options import MAX_FINGERPRINTS, Access
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification
from forgetmark_eval.models.options import ApiOptions, LoadOptions, is_url
from forgetmark_eval.writing import file_stem, require_new

if TYPE_CHECKING:
    from forgetmark_eval.models.loading import ModelSource

_PRECEDENCE = ("match", "inconclusive", "no_match")


class Attribution(Verification):
    """Its own figures are those of the fingerprint that decides the verdict. Every p_value is corrected."""

    matches: list[str]
    fingerprints: dict[str, Verification]


def attribute(
    suspect: "ModelSource",
    fingerprints: Sequence[Path | str] | Path | str,
    *,
    access: Access = "gray",
    evidence: Path | str | None = None,
    max_keys: int | None = None,
    api: ApiOptions | None = None,
    load: LoadOptions | None = None,
) -> Attribution:
    """Verify a model, or a server at a URL, against fingerprint files or folders of them.

    `evidence` is a folder, which gets one file for each. `max_keys` is for each, too.
    """
    named = _open_all([fingerprints] if isinstance(fingerprints, str | Path) else fingerprints)
    files = {
        name: Path(evidence, f"{file_stem(name)}-{own.identity[:8]}.json") if evidence else None
        for name, (_, own) in named.items()
    }
    for name, (_, fingerprint) in named.items():
        looks_within(fingerprint, max_keys)
        if file := files[name]:
            require_new(file)
    check = partial(_checker(suspect, max_keys, api, load), access=access, among=len(named))
    results = {name: check(fingerprint=path, evidence=files[name]) for name, (path, _) in named.items()}
    deciding = min(results.values(), key=lambda own: (_PRECEDENCE.index(own.verdict), own.p_value or 1))
    matches = [name for name, own in results.items() if own.verdict == "match"]
    return Attribution(**deciding.model_dump(), matches=matches, fingerprints=results)


def _checker(
    suspect: "ModelSource", max_keys: int | None, api: ApiOptions | None, load: LoadOptions | None
) -> Callable[..., Verification]:
    # Each import takes seconds, and only one is needed.
    if is_url(suspect):
        from forgetmark_eval.fingerprint.verify_api import verify_api

        return partial(verify_api, str(suspect), options=api or ApiOptions(), max_keys=max_keys)
    from forgetmark_eval.fingerprint.verify import verify
    from forgetmark_eval.models.loading import load_model

    return partial(verify, load_model(suspect, load))


def _open_all(sources: Sequence[Path | str]) -> dict[str, tuple[Path, Fingerprint]]:
    """By licensee or file name, or by path where two would share a name. A copy counts once."""
    paths = [path for source in map(Path, sources) for path in _files_in(source)]
    if not 0 < len(paths) <= MAX_FINGERPRINTS:
        raise ForgetMarkError(f"That is {len(paths):,} fingerprint files. Give 1 to {MAX_FINGERPRINTS:,}.")
    opened: dict[str, tuple[str, Path, Fingerprint]] = {}
    for path in paths:
        fingerprint = load_fingerprint(path)
        if fingerprint.terms is None:
            raise ForgetMarkError(f"{path} is a pair file, which has no controls and can name nobody. Leave it out.")
        opened.setdefault(fingerprint.identity, (fingerprint.terms.licensee or path.stem, path, fingerprint))
    uses = Counter(name for name, _, _ in opened.values())
    return {name if uses[name] == 1 else f"{name} ({path})": (path, own) for name, path, own in opened.values()}


def _files_in(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    return sorted(path for path in source.iterdir() if path.suffix.lower() == ".json" and not path.name.startswith("."))
