"""Take one model through every stage, for each of its forget batches, and score it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from forgetmark_eval.audits.config import MECHANISMS, AuditConfig, Checkpoint, Stage
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.audits.unlearning.mechanisms import Deletion, TeacherLosses, teach
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.progress import progress_bar

_RETAIN_SAMPLE = 8


class Row(NamedTuple):
    run: int
    example: int
    """A place in the pool."""
    role: str
    stage: str
    score: float
    accuracy: float
    seconds: float
    """What making this release cost."""


class _Batch(NamedTuple):
    run: int
    deletions: dict[str, Deletion]
    scored: list[int]
    unseen: list[int]


@dataclass(frozen=True)
class Shadow:
    config: AuditConfig
    pool: Sequence[Item]
    labels: tuple[str, ...]
    number: int
    base_digest: str
    cache: Cache
    load: LoadOptions

    def plan(self) -> tuple[list[int], list[tuple[list[int], list[int]]]]:
        """As places in the pool: the training set, and each run's forget and unseen examples.

        Each model draws its half alone, so the count of an example's shadows says nothing of the target.
        """
        config, size = self.config, self.config.stages[-1].deletions
        order = np.random.default_rng(derive_seed(config.seed, "half", self.number)).permutation(len(self.pool))
        trained, unseen = order[: len(order) // 2].tolist(), order[len(order) // 2 :].tolist()
        starts = range(0, len(trained) - size + 1, size)[: config.batches]
        return trained, [(trained[start : start + size], unseen[start : start + size]) for start in starts]

    def roles(self) -> Iterator[tuple[int, int, str, str]]:
        """The run, example, role and stage of the rows that it will give, but for those that are always retained."""
        for run, (forget, unseen) in enumerate(self.plan()[1]):
            for stage in self.config.stages:
                groups = {"forget": forget[: stage.deletions], "retain": forget[stage.deletions :], "unseen": unseen}
                yield from ((run, place, role, stage.name) for role, places in groups.items() for place in places)

    def __call__(self) -> list[Row]:
        config, rows, (trained, runs) = self.config, list[Row](), self.plan()
        training = [self.pool[place] for place in trained]
        provider = Provider(config, self.labels, training, self.base_digest, self.cache, self.load)
        batches = [self._batch(provider, run, forget, unseen) for run, (forget, unseen) in enumerate(runs)]
        self._require_prompts_fit(provider, batches)
        provider.restore_original()
        with progress_bar(f"Model {self.number}", len(batches), unit="batch") as bar:
            for batch in batches:
                rows += self._serve(provider, batch)
                bar.update()
        return rows

    def _batch(self, provider: Provider, run: int, forget: list[int], unseen: list[int]) -> _Batch:
        stages, places = self.config.stages, {item: place for place, item in enumerate(self.pool)}
        # Stages that differ only in RSD get the same seed, which makes their comparison fair.
        deletions = {
            stage.name: Deletion(
                [self.pool[place] for place in forget[: stage.deletions]],
                derive_seed(provider.key, run, stage.mechanism, stage.deletions),
                stage=stage.name,
            )
            for stage in stages
        }
        watched = replace(deletions[stages[-1].name], seed=run).retained(provider)[:_RETAIN_SAMPLE]
        return _Batch(run, deletions, forget + [places[item] for item in watched] + unseen, unseen)

    def _require_prompts_fit(self, provider: Provider, batches: Sequence[_Batch]) -> None:
        """Before the fine-tuning, which is the long part."""
        for stage in self.config.stages:
            if prompt := MECHANISMS.resolve(stage.mechanism).prompt:
                untuned = provider.untuned()
                for batch in batches:
                    release = replace(untuned, prompt=prompt(provider, batch.deletions[stage.name]))
                    release.require_fits(max(release.lengths([self.pool[place] for place in batch.scored])))

    def _serve(self, provider: Provider, batch: _Batch) -> Iterator[Row]:
        config, (run, deletions, scored, unseen) = self.config, batch
        taught: dict[str, TeacherLosses] = {}
        for stage in config.stages:
            deletion, start = replace(deletions[stage.name], teacher=taught.get(stage.name)), time.perf_counter()
            release = MECHANISMS.resolve(stage.mechanism)(provider, deletion)
            seconds = time.perf_counter() - start
            roles = ["forget"] * stage.deletions
            roles += ["retain"] * (len(scored) - len(unseen) - len(roles)) + ["unseen"] * len(unseen)
            for place, role, reading in zip(scored, roles, release.read([self.pool[p] for p in scored]), strict=True):
                yield Row(run, place, role, stage.name, reading.score, reading.accuracy, seconds)
            students = [later for later in config.stages if config.teacher_of(later) == stage.name]
            wanted = [
                MECHANISMS.resolve(student.mechanism).to_align(provider, deletions[student.name], deletion.forget)
                for student in students
            ]
            taught |= _teach_all(release, students, wanted)


def _teach_all(teacher: Release, students: Sequence[Stage], wanted: list[list[Item]]) -> dict[str, TeacherLosses]:
    """The teacher scores each example once, however many stages learn from it."""
    losses = teach(teacher, list(dict.fromkeys(item for items in wanted for item in items))) if students else {}
    return {
        student.name: TeacherLosses(student.rsd, {item: losses[item] for item in items if item in losses})
        for student, items in zip(students, wanted, strict=True)
        if student.rsd
    }


def score_checkpoint(
    stage: str,
    checkpoint: Checkpoint,
    pool: Sequence[Item],
    labels: tuple[str, ...],
    roles: list[str],
    prompting: Prompting,
    load: LoadOptions,
) -> list[Row]:
    """One stage of the user's own target."""
    prompt = read_text(checkpoint.prompt).strip() if checkpoint.prompt else ""
    release = Release(load_model(checkpoint.model, load), labels, prompt, prompting)
    release.require_distinct_labels()
    return [
        Row(0, place, role, stage, reading.score, reading.accuracy, 0.0)
        for place, (role, reading) in enumerate(zip(roles, release.read(pool), strict=True))
    ]
