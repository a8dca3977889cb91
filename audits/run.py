"""`audit run`: train the shadows as jobs, score every stage, and audit the scores."""

from functools import partial
from pathlib import Path

import pandas as pd

from forgetmark_eval.audits.config import AuditConfig, Target
from forgetmark_eval.audits.data import Dataset, load_dataset
from forgetmark_eval.audits.forgetlira import audit_scores
from forgetmark_eval.audits.results import Audit, Utility, save_audit
from forgetmark_eval.audits.scores import COLUMNS
from forgetmark_eval.audits.shadows import Row, Shadow, score_checkpoint
from forgetmark_eval.configs import read_config
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.jobs import Job, run_jobs
from forgetmark_eval.models.content import content_digest
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.reading import read_text
from forgetmark_eval.sheets import Sheet
from forgetmark_eval.writing import exclusive, write_text


def run_audit(
    config: AuditConfig | Path | str,
    output: Path | str,
    *,
    cache: Path | str | None = None,
    scheduler: str | None = None,
    load: LoadOptions | None = None,
) -> Audit:
    """Write audit.json, risk.csv and scores.csv in `output`.

    With no `target` in the config, one more model than the shadows is trained, and each takes a turn as the target.
    """
    config, output, load = read_config(AuditConfig, config), Path(output), (load or LoadOptions()).in_full_precision()
    cache = Path(cache or output / "cache").resolve()
    dataset = load_dataset(config.data)
    jobs = _target_jobs(config, config.target, dataset, load) if config.target else []
    jobs += _shadow_jobs(config, dataset, cache, load)
    with exclusive(output):
        outcomes = run_jobs([job for _, job in jobs], cache, scheduler=scheduler, label="Models")
        frames = []
        for (name, _), outcome in zip(jobs, outcomes, strict=True):
            if outcome.error:
                raise ForgetMarkError(f"{name}: {outcome.error}")
            frames.append(pd.DataFrame(outcome.result, columns=Row._fields).assign(model=name))
        table = pd.concat(frames, ignore_index=True)
        table["example"] = table["example"].map(dict(enumerate(dataset.ids.values())))
        rows = table[["run", *COLUMNS]].to_dict("records")
        write_text(output / "scores.csv", Sheet("Scores", rows).as_csv(), private=True)
        targets = ["target"] if config.target else [name for name, _ in jobs]
        audit = audit_scores(table, targets).model_copy(update={"utility": _utility(table[table.model.isin(targets)])})
        save_audit(audit, output)
    return audit


def _shadow_jobs(config: AuditConfig, dataset: Dataset, cache: Path, load: LoadOptions) -> list[tuple[str, Job]]:
    pool, count = dataset.items, config.shadows + (config.target is None)
    if count and config.stages[-1].deletions >= len(pool) // 2:
        raise ForgetMarkError(
            f"Each model trains on {len(pool) // 2} examples, which is too few for {config.stages[-1].deletions} "
            "deletions. Give more data, or fewer deletions."
        )
    base = content_digest(config.model, load) if count else ""
    settings = config.model_dump(exclude={"model", "data", "shadows", "target"})
    return [
        (
            f"model-{number}",
            Job(
                ("shadow", base, settings, pool, dataset.labels, number),
                Shadow(config, pool, dataset.labels, number, base, cache, load),
            ),
        )
        for number in range(count)
    ]


def _target_jobs(config: AuditConfig, target: Target, dataset: Dataset, load: LoadOptions) -> list[tuple[str, Job]]:
    pool, trained, jobs = dataset.items, set(dataset.find(target.trained, "target.trained")), []
    before: set[object] = set()
    for stage in config.stages:
        checkpoint, what = target.stages[stage.name], f"The forget set of {stage.name}"
        forget = set(dataset.find(checkpoint.forget, what))
        if untrained := forget - trained:
            raise ForgetMarkError(
                f"{what} overlaps the held-out set: {dataset.ids[min(untrained)]} is not in target.trained."
            )
        if not before <= forget:
            raise ForgetMarkError(f"{what} lacks earlier deletions. List all requests so far.")
        before = set(forget)
        roles = ["forget" if item in forget else "retain" if item in trained else "unseen" for item in pool]
        contents = content_digest(checkpoint.model, load), checkpoint.prompt and read_text(checkpoint.prompt)
        run = partial(score_checkpoint, stage.name, checkpoint, pool, dataset.labels, roles, load)
        jobs.append(("target", Job(("checkpoint", contents, stage.name, pool, dataset.labels, roles), run)))
    return jobs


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
