"""A provider: one resident model, and the fine-tuned weights that every stage starts from."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch

from forgetmark_eval.audits.config import Recipe, Training
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.files.writing import atomic_file
from forgetmark_eval.hashing import derive_seed, digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.losses import mean_nll


def batches(items: Sequence[Item], settings: Training, seed: int) -> list[tuple[list[Item], float]]:
    """Each batch with its learning rate, which falls to zero so that the last batches do not decide the result."""
    random = np.random.default_rng(derive_seed(seed, "batches"))
    # Even sizes: under Adam, a last batch of two examples would move the weights as far as a full one.
    count = math.ceil(len(items) / settings.batch_size)
    parts = [part for _ in range(settings.epochs) for part in np.array_split(random.permutation(len(items)), count)]
    return [
        ([items[index] for index in part.tolist()], settings.learning_rate * (1 - step / len(parts)))
        for step, part in enumerate(parts)
    ]


class Provider:
    def __init__(
        self, recipe: Recipe, labels: tuple[str, ...], items: Sequence[Item], base: str, cache: Cache, load: LoadOptions
    ) -> None:
        """`base` is the digest of the model before fine-tuning."""
        self.recipe, self.labels, self.training, self.cache, self.load = recipe, labels, items, cache, load
        inputs = (base, labels, items, recipe.finetune.model_dump(), recipe.seed, *recipe.prompting.inputs())
        self.key, self._weights = digest(*inputs), cache.path(inputs, ".safetensors")
        self._model: LanguageModel | None = None

    def restore_original(self) -> Release:
        """The fine-tuned model. Every release shares one network, so this ends the life of the one before."""
        if not self._weights.exists():
            release = self.finetune(self.training, derive_seed(self.key))
            with atomic_file(self._weights, private=True) as draft:
                safetensors.torch.save_model(release.model.network, str(draft))
            return release
        release = self.current() if self._model and self._model.name == self.recipe.model else self.untuned()
        safetensors.torch.load_model(release.model.network, self._weights)
        return release

    def untuned(self) -> Release:
        return self.open(self.recipe.model)

    def current(self) -> Release:
        return Release(self._model, self.labels, prompting=self.recipe.prompting) if self._model else self.untuned()

    def open(self, source: Path | str) -> Release:
        """Make another model the resident one."""
        self.unload()
        self._model = load_model(source, self.load)
        # A stage is published as it was measured.
        self._model.stored_dtype = self._model.network.dtype
        self.current().require_distinct_labels()
        return self.current()

    def finetune(self, items: Sequence[Item], seed: int) -> Release:
        release, settings = self.untuned(), self.recipe.finetune
        spans = dict(zip(items, release.spans(items), strict=True))
        steps = [
            Step([Example(spans[item], mean_nll, 1 / len(batch)) for item in batch], rate)
            for batch, rate in batches(items, settings, seed)
        ]
        train_steps(release.model, steps, all_weights=True, label="Fine-tuning")
        return release

    def unload(self) -> None:
        if self._model:
            # Releases still point to it.
            self._model.network = None
        self._model = None
