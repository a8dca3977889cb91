"""Which of several fingerprints does a suspect carry? They may be licensees', or generations of one mark."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.writing import atomic_folder, file_stem, require_new_folder
from forgetmark_eval.fingerprint.file import fingerprints_in, load_fingerprint
from forgetmark_eval.fingerprint.options import MAX_FINGERPRINTS, Access
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.evidence import save_evidence
from forgetmark_eval.fingerprint.verify.finding import Finding, finding_of
from forgetmark_eval.fingerprint.verify.verdict import Check
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.suspects.options import ApiOptions, is_url
lazy from forgetmark_eval.fingerprint.verify.server import check_server
lazy from forgetmark_eval.fingerprint.verify.weights import check_weights
lazy from forgetmark_eval.models.loading import ModelSource

_PRECEDENCE = ("match", "inconclusive", "no_match")


class Attribution(Finding):
    """Its own figures are those of the fingerprint that decides the verdict. Every p_value is corrected."""

    matches: list[str]
    fingerprints: dict[str, Finding]


def attribute(
    suspect: ModelSource,
    fingerprints: Sequence[Path | str] | Path | str,
    *,
    access: Access | None = None,
    evidence: Path | str | None = None,
    max_keys: int | None = None,
    api: ApiOptions | None = None,
    load: LoadOptions | None = None,
) -> Attribution:
    """Verify a model, or a server that `api` describes, against several `fingerprints`: files, or folders of them.

    Args:
        access: By default gray for weights and black for a server, which is then sent no value.
        evidence: A new folder, which gets one file for each.
        max_keys: For each, as in `verify_api`.
    """
    named = open_all(fingerprints)
    access = access or ("black" if is_url(suspect) else "gray")
    if evidence:
        require_new_folder(Path(evidence).resolve())
    opened, keep = list(named.values()), bool(evidence)
    if is_url(suspect):
        with check_server(str(suspect), opened, api or ApiOptions(), access, max_keys, for_evidence=keep) as checks:
            return _conclude(dict(zip(named, checks, strict=True)), evidence)
    checks = check_weights(suspect, opened, access, load, for_evidence=keep)
    return _conclude(dict(zip(named, checks, strict=True)), evidence)


def _conclude(checks: dict[str, Check], evidence: Path | str | None) -> Attribution:
    if evidence:
        with atomic_folder(Path(evidence).resolve()) as draft:
            for name, check in checks.items():
                save_evidence(check, draft / f"{file_stem(name)}-{check.fingerprint.identity[:8]}.json")
    return attribution_of({name: finding_of(check) for name, check in checks.items()})


def attribution_of(findings: dict[str, Finding]) -> Attribution:
    matches = [name for name, finding in findings.items() if finding.verdict == "match"]
    return Attribution(**deciding(findings.values()).model_dump(), matches=matches, fingerprints=findings)


def deciding(findings: Iterable[Finding]) -> Finding:
    """One match outweighs everything, and one doubt outweighs every all-clear."""
    return min(findings, key=lambda finding: (_PRECEDENCE.index(finding.verdict), finding.p_value or 1))


def open_all(fingerprints: Sequence[Path | str] | Path | str) -> dict[str, Fingerprint]:
    """By licensee or file name, or by path where two would share a name. A copy counts once."""
    sources = [fingerprints] if isinstance(fingerprints, str | Path) else fingerprints
    paths = [path for given in map(Path, sources) for path in (fingerprints_in(given) if given.is_dir() else [given])]
    if not 0 < len(paths) <= MAX_FINGERPRINTS:
        raise ForgetMarkError(f"That is {len(paths):,} fingerprint files. Give 1 to {MAX_FINGERPRINTS:,}.")
    opened: dict[str, tuple[str, Fingerprint]] = {}
    for path in paths:
        if (fingerprint := load_fingerprint(path)).terms is None:
            raise ForgetMarkError(f"{path} is a pair file, which has no controls and can name nobody. Leave it out.")
        opened.setdefault(fingerprint.identity, (fingerprint.licensee or path.stem, fingerprint))
    uses = Counter(name for name, _ in opened.values())
    return {name if uses[name] == 1 else f"{name} ({one.path})": one for name, one in opened.values()}
