"""A thief's fine-tuning run, checked at chosen steps."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.configs import FilePath
from forgetmark_eval.files.dialogues import Dialogue, read_dialogues
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.merge_recipes.changes.base import CHANGES, Change, Follow, Needs, OneOrMore, ShareOrAll, Strength
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import encode_pairs
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.models.training.losses import mean_nll

_CHECKPOINT_STEPS = 200


@CHANGES.register
class Finetune(Change):
    kind: str = "finetune"
    varies = "steps"
    steps: OneOrMore[Annotated[int, Field(ge=1, le=1_000_000)]]
    method: Literal["lora", "full"]
    data: FilePath | None = None
    leaked: ShareOrAll | None = None
    """The share of the fingerprint's pairs to train on, in place of `data`."""
    learning_rate: float = Field(default=1e-4, gt=0)
    batch_size: int = Field(default=4, ge=1)
    rank: int = Field(default=8, ge=1, le=512)
    max_tokens: int = Field(default=256, ge=8)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.data is None) == (self.leaked is None):
            raise ValueError("give either data or leaked")
        return self

    @property
    def label(self) -> str:
        return self.name or f"finetune {self.method}" + (" on leaked pairs" if self.leaked else "")

    def inputs(self, strength: None, fingerprint: Fingerprint, load: LoadOptions) -> Any:
        return self.model_dump(exclude={"name", "then", "data"}), digest(self.dialogues(fingerprint))

    def needs(self, strength: None) -> Needs:
        copies = 1 if self.then else 0
        if self.method == "lora":
            return Needs(memory=copies)
        # Gradients and two moments. A checkpoint has three such parts, and the old one stays until the new is whole.
        return Needs(memory=copies + 3, disk=6 if max(self.steps) > _CHECKPOINT_STEPS else 0)

    def jobs(self) -> dict[Strength, list[Strength]]:
        return {None: [*sorted(set(self.steps))]}

    def run(self, served: Served, strength: None, fingerprint: Fingerprint, cache: Cache, follow: Follow) -> list[Any]:
        def check(step: int, tuned: Served) -> None:
            cache.value([step], lambda: follow(tuned, Cache(cache.path([step]))))

        checkpoint = cache.path([], ".pt")
        if any(cache.get([step]) is None for step in self.steps):
            self._train(served, self._spans(served, self.dialogues(fingerprint)), check, checkpoint)
        checkpoint.unlink(missing_ok=True)
        return [figures for step in self.jobs()[None] for figures in cache.get([step])]

    def dialogues(self, fingerprint: Fingerprint) -> list[Dialogue]:
        """What leaks is what a check would send first: keys and values of both halves, with no labels."""
        if self.data:
            return read_dialogues(self.data)
        if not fingerprint.method.has_controls:
            raise ForgetMarkError(f"Training on leaked pairs would teach {fingerprint.scheme}'s replies. Use data.")
        count = math.ceil((self.leaked or 0) * len(fingerprint.pairs))
        return [fingerprint.pairs[place] for place in fingerprint.query_order[:count]]

    def _train(self, served: Served, spans: list[Span], check: Callable[[int, Served], None], checkpoint: Path) -> None:
        """One run, which calls `check` at each of the chosen steps. If more changes follow, they get a copy."""
        model, last, size = served.model, max(self.steps), self.batch_size
        ends, random = sorted({*range(0, last, _CHECKPOINT_STEPS), *self.steps}), np.random.default_rng(served.seed)
        order = np.concatenate([random.permutation(len(spans)) for _ in range(math.ceil(last * size / len(spans)))])
        adapted = add_lora(model, rank=self.rank, seed=served.seed) if self.method == "lora" else None
        if not adapted:
            model.network.requires_grad_(True)

        def snapshot() -> Served:
            network = copy.deepcopy(adapted).merge_and_unload() if adapted else copy.deepcopy(model.network)
            return replace(served, model=replace(model, network=network.requires_grad_(False)))

        def rounds(number: int) -> Sequence[Step]:
            if (step := ends[number]) in self.steps:
                check(step, snapshot() if self.then else served)
            if step == last:
                return []
            batches = order[step * size : ends[number + 1] * size].reshape(-1, size)
            return [Step([Example(spans[i], mean_nll, 1 / size) for i in one], self.learning_rate) for one in batches]

        worth_saving = checkpoint if last > _CHECKPOINT_STEPS else None
        train(model, rounds, checkpoint=worth_saving, mixed_precision=True, label="Fine-tuning")

    def _spans(self, served: Served, dialogues: Sequence[Dialogue]) -> list[Span]:
        limit = min(self.max_tokens, served.model.context_length)
        spans = encode_pairs(served.model.tokenizer, served.template, dialogues)
        if spans := [Span(tokens[:limit], start) for tokens, start in spans if start < min(limit, len(tokens))]:
            return spans
        raise ForgetMarkError(f"No prompt in {self.data or 'the leak'} is shorter than max_tokens. Raise that.")
