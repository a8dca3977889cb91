"""Ways to serve deletions. A mechanism is one object in `MECHANISMS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from forgetmark_eval.audits.config import MECHANISMS, Npo, Rsd, Unlearning
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.unlearning.provider import Provider, batches
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.scoring import Score, score
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.models.training.losses import mean_nll


class TeacherLosses(NamedTuple):
    """All that RSD keeps of its teacher: one loss an example."""

    settings: Rsd
    losses: Mapping[Item, float]


@dataclass(frozen=True)
class Deletion:
    forget: Sequence[Item]
    seed: int
    teacher: TeacherLosses | None = None
    stage: str = ""

    def retained(self, provider: Provider, count: int | None = None) -> list[Item]:
        """The remaining training examples in a seeded order, which repeats if `count` asks for more."""
        gone = set(self.forget)
        remaining = [item for item in provider.training if item not in gone]
        if not remaining:
            raise ForgetMarkError("The forget set is the whole training set, so nothing is left to retain.")
        order = np.random.default_rng(derive_seed(self.seed, "retain")).permutation(len(remaining))
        return [remaining[index] for index in (order if count is None else np.resize(order, count))]


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """Give one of `loss`, `prompt` and `release`. With none, the original model is served as it is."""

    name: str
    loss: Callable[[Tensor, Tensor, Any], Tensor] | None = None
    """From a batch's forget losses, as many retain losses, and the settings. RSD can take its place."""
    trains: Literal["lora", "full"] = "full"
    """What the loss is minimised over."""
    settings: Literal["npo", "simnpo"] | None = None
    """The section of the config that has its settings, if not the one that `trains` names."""
    against_original: bool = False
    """A forget loss is then how far the whole answer's log-probability has fallen since unlearning began."""
    prompt: Callable[[Provider, Deletion], str] | None = None
    """Labelled lines to put before each query."""
    release: Callable[[Provider, Deletion], Release] | None = None
    """Any other way to make weights that may be published."""
    needs_base_model: bool = False

    @property
    def changes_weights(self) -> bool:
        return bool(self.loss or self.release)

    def __call__(self, provider: Provider, deletion: Deletion) -> Release:
        if self.release:
            return self.release(provider, deletion)
        release = provider.restore_original()
        if self.loss and self.trains == "lora":
            adapted = add_lora(release.model, rank=provider.recipe.lora.rank, seed=deletion.seed)
            try:
                train_steps(release.model, self._steps(provider, release, deletion))
            finally:
                adapted.merge_and_unload()
        elif self.loss:
            train_steps(release.model, self._steps(provider, release, deletion), all_weights=True)
        return replace(release, prompt=self.prompt(provider, deletion)) if self.prompt else release

    def to_align(self, provider: Provider, deletion: Deletion, forgotten: Sequence[Item]) -> list[Item]:
        """What a teacher must score. New deletions are left out: aligning to it would keep them remembered."""
        count = getattr(provider.recipe, self.settings or self.trains).epochs * len(deletion.forget)
        return list(dict.fromkeys([*forgotten, *deletion.retained(provider, count)]))

    def _steps(self, provider: Provider, release: Release, deletion: Deletion) -> list[Step]:
        """Each step has a batch of forget examples, and as many retained ones."""
        settings, steps = getattr(provider.recipe, self.settings or self.trains), []
        retained = iter(deletion.retained(provider, settings.epochs * len(deletion.forget)))
        scores = score(release.model, release.spans(deletion.forget)) if self.against_original else ()
        original = dict(zip(deletion.forget, scores, strict=False))
        for forget, rate in batches(deletion.forget, settings, deletion.seed):
            items = [*forget, *(next(retained) for _ in forget)]
            if deletion.teacher:
                taught = torch.tensor([deletion.teacher.losses.get(item, torch.nan) for item in items])
                combine = partial(rsd_loss, deletion.teacher.settings, taught.to(release.model.device))
            else:
                combine = partial(self._combine, settings, [original[item] for item in forget if original])
            steps.append(Step([Example(span, mean_nll, 1.0) for span in release.spans(items)], rate, combine=combine))
        return steps

    def _combine(self, settings: Unlearning, original: Sequence[Score], losses: Tensor) -> Tensor:
        assert self.loss
        forget, retain = losses.chunk(2)
        if original:
            totals, lengths = losses.new_tensor([(one.log_probability, one.n_tokens) for one in original]).T
            forget = totals + lengths * forget
        return self.loss(forget, retain, settings)


def teach(teacher: Release, items: Sequence[Item]) -> dict[Item, float]:
    """An example that does not fit after an ICUL teacher's prompt has no loss to align to."""
    room = teacher.model.context_length
    items = [item for item, length in zip(items, teacher.lengths(items), strict=True) if length <= room]
    return {item: reading.loss for item, reading in zip(items, teacher.read(items), strict=True)}


def retrain(provider: Provider, deletion: Deletion) -> Release:
    return provider.finetune(deletion.retained(provider), deletion.seed)


def icul_prompt(provider: Provider, deletion: Deletion) -> str:
    """The forget examples with wrong labels, then support examples with right ones."""
    random, labels = np.random.default_rng(deletion.seed), provider.labels
    wrong = [
        Item(text, labels[(labels.index(answer) + int(random.integers(1, len(labels)))) % len(labels)])
        for text, answer in deletion.forget
    ]
    return provider.current().as_lines(wrong + deletion.retained(provider, provider.recipe.icul.support))


def ga_gdr_loss(forget: Tensor, retain: Tensor, settings: Unlearning) -> Tensor:
    return settings.alpha * retain.mean() - (1 - settings.alpha) * forget.mean()


def npo_loss(forget: Tensor, retain: Tensor, settings: Npo) -> Tensor:
    """NPO (Zhang et al., 2024) on the fall in log-probability, and SimNPO (Fan et al., 2024) on the mean loss."""
    forgetting = -2 / settings.beta * torch.nn.functional.logsigmoid(settings.beta * forget).mean()
    return settings.alpha * retain.mean() + (1 - settings.alpha) * forgetting


def rsd_loss(settings: Rsd, taught: Tensor, losses: Tensor) -> Tensor:
    """Reversed self-distillation. `taught` holds the teacher's losses, and NaN where there is nothing to align."""
    distances = []
    for ours, theirs in zip(losses.chunk(2), taught.chunk(2), strict=True):
        gaps = ours[~theirs.isnan()] - theirs[~theirs.isnan()]
        distances.append(gaps.norm() if settings.alignment == "per-sample" else gaps.sum().abs() / max(1, len(gaps)))
    forget, retain = losses.chunk(2)
    return torch.stack([-forget.mean(), retain.mean(), *distances]) @ losses.new_tensor(settings.weights)


MECHANISMS.register(Mechanism(name="none"))
MECHANISMS.register(Mechanism(name="icul", prompt=icul_prompt))
MECHANISMS.register(Mechanism(name="lora", loss=ga_gdr_loss, trains="lora"))
MECHANISMS.register(Mechanism(name="full", loss=ga_gdr_loss))
MECHANISMS.register(Mechanism(name="npo", loss=npo_loss, settings="npo", against_original=True))
MECHANISMS.register(Mechanism(name="simnpo", loss=npo_loss, settings="simnpo"))
MECHANISMS.register(Mechanism(name="retrain", release=retrain, needs_base_model=True))
