"""Ways to serve deletions. A mechanism is one function and one row of `MECHANISMS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forgetmark_eval.audits.config import Mechanism, Rsd, Unlearning
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.provider import Provider, batches
from forgetmark_eval.audits.releases import Release, as_line
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.adapters import add_lora
from forgetmark_eval.models.scoring import mean_nll
from forgetmark_eval.models.training import Example, Step, train_steps


class Lesson(NamedTuple):
    """All that RSD keeps of its teacher: one loss an example."""

    settings: Rsd
    losses: Mapping[Item, float]


@dataclass(frozen=True)
class Deletion:
    forget: Sequence[Item]
    seed: int
    lesson: Lesson | None = None

    def retained(self, provider: Provider, count: int | None = None) -> list[Item]:
        """The remaining training examples in a seeded order, which repeats if `count` asks for more."""
        gone = set(self.forget)
        remaining = [item for item in provider.training if item not in gone]
        if not remaining:
            raise ForgetMarkError("The forget set is the whole training set, so nothing is left to retain.")
        order = np.random.default_rng(derive_seed(self.seed, "retain")).permutation(len(remaining))
        return [remaining[index] for index in (order if count is None else np.resize(order, count))]

    def to_align(self, provider: Provider, mechanism: Mechanism, forgotten: Sequence[Item]) -> list[Item]:
        """What a teacher must score. New deletions are left out: aligning to it would keep them remembered."""
        count = getattr(provider.recipe, mechanism).epochs * len(self.forget)
        return list(dict.fromkeys([*forgotten, *self.retained(provider, count)]))


def teach(teacher: Release, items: Sequence[Item]) -> dict[Item, float]:
    """An example that does not fit after an ICUL teacher's prompt has no loss to align to."""
    room = teacher.model.context_length
    items = [item for item, length in zip(items, teacher.lengths(items), strict=True) if length <= room]
    return {item: reading.loss for item, reading in zip(items, teacher.read(items), strict=True)}


def no_unlearning(provider: Provider, _: Deletion) -> Release:
    return provider.original()


def retrain(provider: Provider, deletion: Deletion) -> Release:
    return provider.finetune(deletion.retained(provider), deletion.seed)


def in_context(provider: Provider, deletion: Deletion) -> Release:
    return replace(provider.original(), prompt=icul_prompt(provider, deletion))


def icul_prompt(provider: Provider, deletion: Deletion) -> str:
    """The forget examples with wrong labels, then support examples with right ones."""
    random, labels = np.random.default_rng(deletion.seed), provider.labels
    wrong = [
        Item(text, labels[(labels.index(answer) + int(random.integers(1, len(labels)))) % len(labels)])
        for text, answer in deletion.forget
    ]
    support = deletion.retained(provider, provider.recipe.icul.support)
    return "\n".join(map(as_line, wrong + support))


def lora(provider: Provider, deletion: Deletion) -> Release:
    release = provider.original()
    adapted = add_lora(release.model, rank=provider.recipe.lora.rank, seed=deletion.seed)
    try:
        train_steps(release.model, _steps(provider, release, deletion, provider.recipe.lora))
    finally:
        adapted.merge_and_unload()
    return release


def full(provider: Provider, deletion: Deletion) -> Release:
    release = provider.original()
    train_steps(release.model, _steps(provider, release, deletion, provider.recipe.full), all_weights=True)
    return release


def _steps(provider: Provider, release: Release, deletion: Deletion, settings: Unlearning) -> list[Step]:
    """Each step has a batch of forget examples, and as many retained ones."""
    retained = iter(deletion.retained(provider, settings.epochs * len(deletion.forget)))
    steps = []
    for forget, rate in batches(deletion.forget, settings, deletion.seed):
        items = [*forget, *(next(retained) for _ in forget)]
        if deletion.lesson:
            taught = torch.tensor([deletion.lesson.losses.get(item, torch.nan) for item in items])
            combine = partial(rsd_loss, deletion.lesson.settings, taught.to(release.model.device))
        else:
            combine = partial(ga_gdr_loss, settings.alpha)
        examples = [Example(span, mean_nll, 1.0) for span in release.spans(items)]
        steps.append(Step(examples, rate, combine=combine))
    return steps


def ga_gdr_loss(alpha: float, losses: Tensor) -> Tensor:
    forget, retain = losses.chunk(2)
    return alpha * retain.mean() - (1 - alpha) * forget.mean()


def rsd_loss(settings: Rsd, taught: Tensor, losses: Tensor) -> Tensor:
    """Reversed self-distillation. `taught` holds the teacher's losses, and NaN where there is nothing to align."""
    distances = []
    for own, theirs in zip(losses.chunk(2), taught.chunk(2), strict=True):
        gaps = own[~theirs.isnan()] - theirs[~theirs.isnan()]
        distances.append(gaps.norm() if settings.alignment == "per-sample" else gaps.sum().abs() / max(1, len(gaps)))
    forget, retain = losses.chunk(2)
    return torch.stack([-forget.mean(), retain.mean(), *distances]) @ losses.new_tensor(settings.weights)


MECHANISMS: dict[Mechanism, Callable[[Provider, Deletion], Release]] = {
    "none": no_unlearning,
    "icul": in_context,
    "lora": lora,
    "full": full,
    "retrain": retrain,
}
