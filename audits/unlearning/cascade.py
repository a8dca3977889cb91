"""Serve deletion requests in order, each with the cheapest mechanism whose measured capacity covers it."""

import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from forgetmark_eval.audits.config import MECHANISMS, CascadeConfig
from forgetmark_eval.audits.data import Dataset, Item, load_dataset
from forgetmark_eval.audits.results import Utility
from forgetmark_eval.audits.unlearning.ledger import PRIVATE, PUBLIC, UNTRAINED, Cascade, Published
from forgetmark_eval.audits.unlearning.mechanisms import Deletion, Mechanism, TeacherLosses, teach
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.audits.unlearning.releases import ContextOverflowError, Release
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.configs import read_config
from forgetmark_eval.files.reading import load_result, read_text
from forgetmark_eval.files.writing import atomic_folder, exclusive, require_new_folder, save_result, write_text
from forgetmark_eval.hashing import derive_seed, digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest
from forgetmark_eval.models.training.lora import save_model

_PROMPT = "icul-prompt.txt"
_RETAIN_SAMPLE = 256
_log = logging.getLogger(__name__)


def run_cascade(config: CascadeConfig | Path | str, output: Path | str, *, load: LoadOptions | None = None) -> Cascade:
    """Make one stage for each request. Requests added later continue the same cascade.

    A stage is published in `output`/stages only if its weights were unlearned and it is within capacity.
    The others are kept in `output`/private/stages.
    """
    config, output, load = read_config(CascadeConfig, config), Path(output), (load or LoadOptions()).in_full_precision()
    dataset = load_dataset(config.data)
    held_out = _load_held_out(config, dataset)
    forget_sets = _forget_sets(config, dataset, held_out)
    base = content_digest(config.model, load)
    # Every stage starts from the same weights, whatever release of ours serves it.
    private = Cache(output / "private", outlasts_upgrades=True)
    provider = Provider(config, dataset.labels, dataset.items, base, private, load)
    settings = config.settings_of(map(MECHANISMS.resolve, config.mechanisms))
    settings |= config.model_dump(include={"mechanisms", "max_accuracy_drop", "rsd"})
    keys = [digest(provider.key, settings, held_out, forget) for forget in forget_sets]
    server, path = _Server(config, provider, held_out, forget_sets, output), output / "cascade.json"

    with exclusive(output):
        private.folder.mkdir(exist_ok=True)
        private.folder.chmod(0o700)
        cascade = _withdraw_unfit(load_result(Cascade, path), output) if path.exists() else server.begin()
        save_result(cascade, path)
        if [stage.inputs_sha256 for stage in cascade.stages] != keys[: len(cascade.stages)]:
            raise ForgetMarkError(
                f"{output} has stages that were published from other requests, data or settings. "
                "Only add requests at the end, or choose another output."
            )
        for key in keys[len(cascade.stages) :]:
            cascade = cascade.model_copy(update={"stages": [*cascade.stages, server.serve(cascade, key)]})
            save_result(cascade, path)
    return cascade


def _withdraw_unfit(cascade: Cascade, output: Path) -> Cascade:
    """A ledger with no folders was written when every stage was published, even one with the original weights."""
    # What a kill left half written may hold them too.
    for draft in (output / PUBLIC).glob(".[0-9]*.draft"):
        shutil.rmtree(draft)
    over_capacity = {stage.name for stage in cascade.stages if stage.mechanism in stage.over_capacity}
    for exposed in (output / PUBLIC).glob("[0-9]*-*"):
        if exposed.name in over_capacity or exposed.name.partition("-")[2] in UNTRAINED:
            (output / PRIVATE).mkdir(exist_ok=True)
            shutil.move(exposed, output / PRIVATE / exposed.name)
            _log.warning("Moved %s to %s, as it is not fit to release. Withdraw any copy.", exposed, PRIVATE)
    stages = []
    for stage in cascade.stages:
        place = PRIVATE if stage.mechanism in UNTRAINED or stage.name in over_capacity else PUBLIC
        stages.append(stage.model_copy(update={"folder": stage.folder or f"{place}/{stage.name}"}))
    return cascade.model_copy(update={"stages": stages})


def _load_held_out(config: CascadeConfig, dataset: Dataset) -> list[Item]:
    place = "source" if Path(config.held_out).suffix or Path(config.held_out).is_absolute() else "split"
    if place == "split" and Path(config.data.source).is_file():
        raise ForgetMarkError(f"held_out is {config.held_out!r}, but a file has no splits. Name another file.")
    data = config.data.model_copy(update={place: config.held_out, "id": None, "rows": config.held_out_rows})
    items = load_dataset(data).items
    if dataset.labels and (unknown := {item.answer for item in items} - set(dataset.labels)):
        raise ForgetMarkError(f"The held-out set has the label {min(unknown)!r}, which the training data lacks.")
    return items


def _forget_sets(config: CascadeConfig, dataset: Dataset, held_out: Sequence[Item]) -> list[list[Item]]:
    texts = {item.text for item in held_out}
    sets: list[list[Item]] = [[]]
    for number, request in enumerate(config.requests, start=1):
        items = dataset.find(request, f"Request {number}")
        if both := [item for item in items if item.text in texts]:
            raise ForgetMarkError(
                f"Request {number} overlaps the held-out set: example {dataset.ids[both[0]]} is in both. "
                "Remove it from the held-out set."
            )
        sets.append(list(dict.fromkeys([*sets[-1], *items])))
    if config.rsd and config.rsd.teacher:
        raise ForgetMarkError("In a cascade, the teacher is always the stage before. Remove rsd.teacher.")
    mechanisms = [MECHANISMS.resolve(name) for name in config.mechanisms]
    if not config.finetune.epochs and (unfit := [one.name for one in mechanisms if one.needs_base_model]):
        raise ForgetMarkError(f"{unfit[0]} needs the base model and finetune.epochs above 0.")
    if not dataset.labels and all(one.prompt for one in mechanisms):
        raise ForgetMarkError(f"{mechanisms[0].name} needs labelled data. Add lora or full to the mechanisms.")
    return sets[1:]


@dataclass(frozen=True)
class _Server:
    config: CascadeConfig
    provider: Provider
    held_out: Sequence[Item]
    forget_sets: Sequence[Sequence[Item]]
    output: Path

    def begin(self) -> Cascade:
        for place in (PUBLIC, PRIVATE):
            require_new_folder(self.output / place)
        (self.output / PUBLIC).mkdir(exist_ok=True)
        start = time.perf_counter()
        release = self.provider.restore_original()
        return Cascade(original=self._measure(release, Deletion([], 0), time.perf_counter() - start), stages=[])

    def serve(self, cascade: Cascade, key: str) -> Published:
        number = len(cascade.stages) + 1
        deletion = Deletion(self.forget_sets[number - 1], derive_seed(key), stage=str(number))
        # The forget set only grows, so what fell short before is not tried again.
        spent = {name for stage in cascade.stages for name in stage.over_capacity}
        listed = map(MECHANISMS.resolve, self.config.mechanisms)
        usable = [mechanism for mechanism in listed if self.provider.labels or not mechanism.prompt]
        candidates = [mechanism for mechanism in usable if mechanism.name not in spent] or usable[-1:]
        floor, over = (cascade.original.held_out_accuracy or 0) - self.config.max_accuracy_drop, {}
        for mechanism in candidates:
            _log.info("Stage %d, %d deletions: trying %s.", number, len(deletion.forget), mechanism.name)
            start = time.perf_counter()
            teacher = self._teacher(deletion, mechanism, cascade)
            release = mechanism(self.provider, replace(deletion, teacher=teacher))
            try:
                utility = self._measure(release, deletion, time.perf_counter() - start)
            except ContextOverflowError:
                if mechanism == candidates[-1]:
                    raise
                over[mechanism.name] = "The prompt is longer than the context."
                continue
            if (utility.held_out_accuracy or 0) >= floor:
                break
            over[mechanism.name] = f"Held-out accuracy is {utility.held_out_accuracy:.3f}, below {floor:.3f}."
        else:
            over[mechanism.name] += " No mechanism is left, so the stage is not published."
        name = f"{number:03}-{mechanism.name}"
        fit_to_release = mechanism.changes_weights and not release.prompt and mechanism.name not in over
        folder = f"{PUBLIC if fit_to_release else PRIVATE}/{name}"
        self._save(release, self.output / folder)
        return Published(
            name=name,
            mechanism=mechanism.name,
            teacher=cascade.stages[-1].name if teacher else None,
            deletions=len(deletion.forget),
            utility=utility,
            over_capacity=over,
            inputs_sha256=key,
            folder=folder,
        )

    def _teacher(self, deletion: Deletion, mechanism: Mechanism, cascade: Cascade) -> TeacherLosses | None:
        if not (self.config.rsd and cascade.stages and mechanism.loss):
            return None
        folder = self.output / str(cascade.stages[-1].folder)
        prompt = read_text(folder / _PROMPT).strip() if (folder / _PROMPT).exists() else ""
        self.provider.unload()
        teacher = Release(load_model(folder, self.provider.load), self.provider.labels, prompt, self.config.prompting)
        items = mechanism.to_align(self.provider, deletion, self.forget_sets[len(cascade.stages) - 1])
        return TeacherLosses(self.config.rsd, teach(teacher, items))

    def _measure(self, release: Release, deletion: Deletion, seconds: float) -> Utility:
        groups = (deletion.forget, deletion.retained(self.provider)[:_RETAIN_SAMPLE], self.held_out)
        forget, retain, held_out = (fmean(one.accuracy for one in release.read(g)) if g else None for g in groups)
        return Utility(forget_accuracy=forget, retain_accuracy=retain, held_out_accuracy=held_out, seconds=seconds)

    def _save(self, release: Release, folder: Path) -> None:
        # A kill can leave a stage that the ledger never listed.
        for place in (PUBLIC, PRIVATE):
            for unlisted in (self.output / place).glob(folder.name.split("-")[0] + "-*"):
                if unlisted.name.split("-", 1)[1] in MECHANISMS.names():
                    shutil.rmtree(unlisted)
        with atomic_folder(folder) as draft:
            save_model(release.model, draft)
            if release.prompt:
                write_text(draft / _PROMPT, release.prompt + "\n", private=True)
