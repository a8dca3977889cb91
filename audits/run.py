"""`audit run`: train the shadows as jobs, score every stage, and audit the scores."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from forgetmark_eval.audits.attacks.cohorts import Cohort, TooFewExamplesError, TooFewShadowsError
from forgetmark_eval.audits.attacks.forgetlira import audit_scores
from forgetmark_eval.audits.attacks.gate import require_limit
from forgetmark_eval.audits.config import MECHANISMS, AuditConfig, Target
from forgetmark_eval.audits.data import Dataset, load_dataset
from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.audits.provenance import Audited, Source
from forgetmark_eval.audits.results import Audit, Utility, save_audit
from forgetmark_eval.audits.scores import COLUMNS, arrange
from forgetmark_eval.audits.unlearning.shadows import Row, Shadow, score_checkpoint
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.configs import read_config
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.files.sheets import Sheet
from forgetmark_eval.files.writing import exclusive, write_text
from forgetmark_eval.hashing import digest, file_digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.jobs.runner import Job, run_jobs
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest, provenance
from forgetmark_eval.versions import extension_version


def run_audit(
    config: AuditConfig | Path | str,
    output: Path | str,
    *,
    cache: Path | str | None = None,
    scheduler: str | None = None,
    fail_above: float | None = None,
    load: LoadOptions | None = None,
) -> Audit:
    """Train the shadows of `config`, and write audit.json, risk.csv and scores.csv in `output`.

    With no `target` in the config, one more model than the shadows is trained, and each takes a turn as the target.

    Args:
        cache, scheduler: A folder of finished models that audits may share, and the address of a Dask scheduler.
        fail_above: As in `audit_scores`.
    """
    require_limit(fail_above)
    config, output, load = read_config(AuditConfig, config), Path(output), (load or LoadOptions()).in_full_precision()
    finished = Cache(Path(cache or output / "cache").resolve())
    dataset = load_dataset(config.data)
    roles = _target_roles(config, config.target, dataset) if config.target else {}
    shadows = _shadows(config, dataset, finished, load)
    targets, stages = ["target"] if config.target else list(shadows), [stage.name for stage in config.stages]
    _require_enough_shadows(roles, shadows, targets, stages)
    jobs = _target_jobs(config.target, roles, dataset, config.prompting, load) if config.target else []
    jobs += [(name, _shadow_job(shadow)) for name, shadow in shadows.items()]
    with exclusive(output):
        outcomes = run_jobs([job for _, job in jobs], finished, scheduler=scheduler, label="Models")
        frames = []
        for (name, _), outcome in zip(jobs, outcomes, strict=True):
            if outcome.error:
                raise ForgetMarkError(f"{name}: {outcome.error}")
            frames.append(pd.DataFrame(outcome.result, columns=Row._fields).assign(model=name))
        table = pd.concat(frames, ignore_index=True)
        table["example"] = table["example"].map(dict(enumerate(dataset.ids.values())))
        rows = table[["run", *COLUMNS]].to_dict("records")
        write_text(output / "scores.csv", Sheet("Scores", rows).as_csv(), private=True)
        audit = audit_scores(table, targets, stages=stages, fail_above=fail_above)
        utility = _utility(table[table.model.isin(targets)])
        audit = audit.model_copy(update={"utility": utility, "audited": _audited(config, dataset, load)})
        save_audit(audit, output)
    return audit


def _shadows(config: AuditConfig, dataset: Dataset, cache: Cache, load: LoadOptions) -> dict[str, Shadow]:
    pool, count = dataset.items, config.shadows + (config.target is None)
    if count and config.stages[-1].deletions >= len(pool) // 2:
        raise ForgetMarkError(
            f"Each model trains on {len(pool) // 2} examples, which is too few for {config.stages[-1].deletions} "
            "deletions. Give more data, or fewer deletions."
        )
    base = content_digest(config.model, load) if count else ""
    return {f"model-{n}": Shadow(config, pool, dataset.labels, n, base, cache, load) for n in range(count)}


def _shadow_job(shadow: Shadow) -> Job:
    config = shadow.config
    mechanisms = [MECHANISMS.resolve(stage.mechanism) for stage in config.stages]
    settings = config.settings_of(mechanisms) | config.model_dump(include={"finetune", "seed", "stages", "batches"})
    settings |= {"code": list(map(extension_version, mechanisms)), "prompt": config.prompting.inputs()}
    return Job(("shadow", shadow.base_digest, settings, shadow.pool, shadow.labels, shadow.number), shadow)


def _require_enough_shadows(
    roles: dict[str, list[str]], shadows: dict[str, Shadow], targets: list[str], stages: list[str]
) -> None:
    """Which examples can be audited depends on the roles alone, and those are known before any training."""
    rows = [("target", 0, place, role, stage) for stage in roles for place, role in enumerate(roles[stage])]
    rows += [(name, *row) for name, shadow in shadows.items() for row in shadow.roles()]
    plan = arrange(pd.DataFrame(rows, columns=["model", "run", *COLUMNS[1:-1]]).assign(score=0.0), "The plan", stages)
    audited = [plan.models.index(name) for name in targets]
    batches = np.unique(plan.deleted[np.isin(plan.model, audited) & plan.member]).tolist()
    for deleted in [batches, *([batch] for batch in batches if len(batches) > 1)]:
        try:
            Cohort(plan, deleted, audited, "shrunk" if len(plan.models) > 1 else None)
        except TooFewShadowsError as error:
            raise ForgetMarkError(
                f"The plan leaves too few shadows for the examples deleted before {stages[deleted[-1]]}. {error} "
                "Raise shadows, batches or deletions."
            ) from None
        except TooFewExamplesError as error:
            # One small request among others is reported as untested.
            if deleted is batches:
                raise ForgetMarkError(f"The plan is too small. {error} Give more data or deletions.") from None


def _target_roles(config: AuditConfig, target: Target, dataset: Dataset) -> dict[str, list[str]]:
    """For each stage, the role of each example of the pool."""
    pool, trained, roles = dataset.items, set(dataset.find(target.trained, "target.trained")), {}
    before: set[object] = set()
    for stage in config.stages:
        checkpoint, what = target.stages[stage.name], f"The forget set of {stage.name}"
        forget = set(dataset.find(checkpoint.forget, what))
        if untrained := forget - trained:
            raise ForgetMarkError(
                f"{what} overlaps the held-out set: {dataset.ids[min(untrained)]} is not in target.trained."
            )
        if not before <= forget:
            raise ForgetMarkError(
                f"{what} lacks earlier deletions. List all requests so far, and the stages oldest first."
            )
        before = set(forget)
        roles[stage.name] = ["forget" if item in forget else "retain" if item in trained else "unseen" for item in pool]
    return roles


def _target_jobs(
    target: Target, roles: dict[str, list[str]], dataset: Dataset, prompting: Prompting, load: LoadOptions
) -> list[tuple[str, Job]]:
    pool, jobs = dataset.items, []
    for stage, stage_roles in roles.items():
        checkpoint = target.stages[stage]
        contents = content_digest(checkpoint.model, load), checkpoint.prompt and read_text(checkpoint.prompt)
        run = partial(score_checkpoint, stage, checkpoint, pool, dataset.labels, stage_roles, prompting, load)
        jobs.append(
            ("target", Job(("checkpoint", contents, stage, pool, dataset.labels, stage_roles, prompting.inputs()), run))
        )
    return jobs


def _audited(config: AuditConfig, dataset: Dataset, load: LoadOptions) -> Audited:
    releases = config.target.stages if config.target else {}
    models = {f"release {name}": checkpoint.model for name, checkpoint in releases.items()}
    models |= {"base": config.model} if config.shadows or not releases else {}
    sources = []
    for role, name in models.items():
        commit, files = provenance(name, load)
        sources.append(Source(role=role, name=name, commit=commit, sha256=files))
    path = Path(config.data.source)
    sha256 = {path.name: file_digest(path) if path.is_file() else digest(dataset.items)}
    data = Source(role="data", name=config.data.source, sha256=sha256, records=len(dataset.items))
    return Audited.today([*sources, data], config.prompt)


def _utility(table: pd.DataFrame) -> dict[str, Utility]:
    result = {}
    for stage, rows in table.groupby("stage", sort=False):
        accuracy = rows.groupby("role")["accuracy"].mean()
        result[stage] = Utility(
            forget_accuracy=accuracy.get("forget"),
            retain_accuracy=accuracy.get("retain"),
            held_out_accuracy=accuracy.get("unseen"),
            seconds=rows["seconds"].mean(),
        )
    return result
