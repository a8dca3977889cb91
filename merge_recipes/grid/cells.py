"""One job of a grid: change a model, and check it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mergekit.config import MergeConfiguration

from forgetmark_eval.fingerprint.public_texts import ORDINARY_PROMPTS
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import judge
from forgetmark_eval.harmlessness.suite import Suite
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.merge_recipes import merging
from forgetmark_eval.merge_recipes.changes.base import Change, Strength
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.merge_recipes.grid.config import GridConfig
from forgetmark_eval.merge_recipes.grid.results import Figures
from forgetmark_eval.merge_recipes.names import loadable
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import BARE, encode
from forgetmark_eval.models.scoring import score

Link = tuple[Change, Strength]
"""A fine-tuning run has no one strength: it gives a cell at each of its steps."""


@dataclass(frozen=True)
class CellJob:
    config: GridConfig
    fingerprint: Fingerprint
    model: str
    links: Sequence[Link]
    recipe: MergeConfiguration | None
    in_memory: bool
    digests: Mapping[str, str]
    scratch: Path
    load: LoadOptions
    suite: Suite | None
    progress: Cache
    """Where an unfinished fine-tuning run is kept."""

    def __call__(self) -> list[dict[str, Any]]:
        """Only figures come back: the scores of single pairs would show the split."""
        served = Served(self._start(), self.fingerprint.template, self.config.seed, self.load)
        return self._follow(served, self.links, self.progress)

    def _follow(self, served: Served, links: Sequence[Link], progress: Cache) -> list[dict[str, Any]]:
        if not links:
            return [self._check(served).model_dump()]
        (change, strength), *rest = links
        return change.run(
            served, strength, self.fingerprint, progress, lambda changed, inner: self._follow(changed, rest, inner)
        )

    def _start(self) -> LanguageModel:
        scalar = merging.as_scalar(self.recipe) if self.recipe and self.in_memory else None
        if self.recipe and not scalar:
            return merging.merge_on_disk(self.recipe, self.scratch, self.load, self.config.seed)
        if not scalar:
            merging.release_sources()
        # mergekit takes the configuration and the tokenizer from the base.
        source = loadable(scalar.models[scalar.base]) if scalar and scalar.base is not None else self.model
        model = load_model(source, self.load)
        if scalar:
            merging.merge_in_memory(scalar, model, self.digests, self.load, self.config.seed)
        return model

    def _check(self, served: Served) -> Figures:
        access, fingerprint = self.config.access, self.fingerprint
        replies = access != "likelihoods"
        seen = ask(served.suspect(), fingerprint, likelihoods=access != "black", replies=replies, samples=replies)
        as_verify = seen.without_samples() if access == "gray" else seen
        has_references = fingerprint.terms is not None and bool(fingerprint.terms.references)
        return Figures(
            verification=judge(fingerprint, as_verify),
            black_box=judge(fingerprint, seen.replies_alone()) if access == "gray" else None,
            without_references=judge(fingerprint.without_references(), as_verify) if has_references else None,
            utility=self.suite.mean(served.model) if self.suite else _perplexity(served.model),
        )


def _perplexity(model: LanguageModel) -> float:
    """On twenty everyday sentences, which is enough to show a ruined model."""
    texts = encode(model.tokenizer, BARE, ORDINARY_PROMPTS)
    scores = score(model, [Span(tokens, 1) for tokens in texts])
    return math.exp(min(700, -sum(one.log_probability for one in scores) / sum(one.n_tokens for one in scores)))
