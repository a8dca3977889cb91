"""`audit releases`: read each model once, and judge the releases."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from forgetmark_eval.audits.attacks.gate import require_limit
from forgetmark_eval.audits.config import Columns
from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.audits.provenance import Audited, Source
from forgetmark_eval.audits.published.canaries import load_canaries
from forgetmark_eval.audits.published.judging import BEFORE, Judge
from forgetmark_eval.audits.published.pool import Pool
from forgetmark_eval.audits.published.records import Records, load_records
from forgetmark_eval.audits.published.scores import Readings
from forgetmark_eval.audits.published.tokens import lay_out, read_tokens, scored_tokens, template_for
from forgetmark_eval.audits.results import Audit, save_audit
from forgetmark_eval.audits.scores import MAX_STAGES
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.writing import atomic_file, exclusive
from forgetmark_eval.hashing import digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_model, load_without_weights, require_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import provenance

Name = Path | str


def audit_releases(
    releases: Name | Sequence[Name],
    output: Name,
    *,
    forget: Name | Sequence[Name] = (),
    unseen: Name | None = None,
    canaries: Name | None = None,
    base: Name | None = None,
    before: Name | None = None,
    retrained: Name | None = None,
    columns: Columns | None = None,
    prompting: Prompting | None = None,
    fail_above: float | None = None,
    load: LoadOptions | None = None,
) -> Audit:
    """Audit models or adapters, oldest first, and write audit.json and risk.csv in `output`. It trains nothing.

    Args:
        forget: The records that were deleted before the first release, or one file for each release.
        unseen: Records from the same pool that no model was trained on.
        canaries: The folder that `choose_canaries` wrote, in place of those two.
        base, retrained: The model before fine-tuning, and one that was fine-tuned without the deleted records.
        before: The model from before any deletion. It shows whether the attacks work, and never counts as a leak.
        columns, prompting: The names of the records' fields, and the text around them in training.
        fail_above: As in `audit_scores`.
    """
    require_limit(fail_above)
    load, prompting, output = (load or LoadOptions()).in_full_precision(), prompting or Prompting(), Path(output)
    names = _release_names(releases := _listed(releases))
    pool = _pool(_listed(forget), unseen, canaries, columns, len(releases))
    stages = ({BEFORE: str(before)} if before else {}) | dict(zip(names, releases, strict=True))
    references = {role: str(name) for role, name in (("base", base), ("retrained", retrained)) if name}
    for name in (*stages.values(), *references.values()):
        require_model(name, load)
    tokenizer = load_without_weights(releases[0], load).tokenizer
    template = template_for(pool.unseen.kind, prompting, tokenizer)
    laid = lay_out(pool.records, template, prompting, tokenizer)
    tokens, cache, sources, inputs = scored_tokens(laid), Cache(output / "cache"), list[Source](), digest(laid)

    def read(role: str, name: str) -> Readings:
        commit, files = provenance(name, load)
        sources.append(Source(role=role, name=name, commit=commit, sha256=files))

        def make(path: Path) -> None:
            readings = read_tokens(load_model(name, load), laid, tokenizer)
            with atomic_file(path, private=True) as draft, draft.open("wb") as file:
                np.save(file, readings)

        return Readings(*np.load(cache.file((files, load.dtype, inputs), ".npy", make)))

    with exclusive(output):
        of_references = {role: read(role, name) for role, name in references.items()}
        of_stages = {stage: read(BEFORE if stage == BEFORE else "release", name) for stage, name in stages.items()}
        judge = Judge(pool, tokens, of_stages, of_references)
        sources += [*(_source("forget", file) for file in pool.forget), _source("unseen", pool.unseen)]
        shown = template.prompt("{prompt}") + template.continuation("{response}")
        audited = Audited.today(sources, None if pool.unseen.kind == "plain texts" else shown)
        audit = judge.audit(fail_above=fail_above, by_coins=bool(canaries)).model_copy(update={"audited": audited})
        save_audit(audit, output)
    return audit


def _listed(names: Name | Sequence[Name]) -> list[str]:
    return [str(names)] if isinstance(names, Path | str) else [str(name) for name in names]


def _release_names(releases: list[str]) -> list[str]:
    """Each one's last part, if that tells them apart."""
    if not 0 < len(releases) <= MAX_STAGES:
        raise ForgetMarkError(f"There are {len(releases)} releases. Audit 1 to {MAX_STAGES} at a time.")
    for names in ([Path(name).name or name for name in releases], releases):
        if len({BEFORE, *names}) > len(names):
            return names
    raise ForgetMarkError("A release is given twice. Name each once, oldest first.")


def _pool(forget: list[str], unseen: Name | None, canaries: Name | None, columns: Columns | None, count: int) -> Pool:
    if canaries and not (forget or unseen):
        planted, others = load_canaries(canaries)
        return Pool.of([planted], others)
    if canaries or not (forget and unseen):
        raise ForgetMarkError("Give --forget and --unseen, or --canaries alone.")
    if len(forget) not in (1, count):
        raise ForgetMarkError(
            f"There are {len(forget)} forget files for {count} releases. Give one for all, or one for each, in order."
        )
    return Pool.of([load_records(name, columns) for name in forget], load_records(unseen, columns))


def _source(role: str, file: Records) -> Source:
    return Source(role=role, name=file.name, sha256={Path(file.name).name: file.sha256}, records=len(file.distinct))
