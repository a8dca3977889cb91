"""Check everything that a grid needs, and list its jobs, before any of them runs."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from mergekit.config import MergeConfiguration

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.harmlessness.suite import Suite
from forgetmark_eval.jobs import Job, job_name
from forgetmark_eval.merge_recipes.cells import Link, Work
from forgetmark_eval.merge_recipes.config import (
    MAX_CELLS,
    Change,
    Finetune,
    GridConfig,
    Mark,
    Merge,
    Paraphrase,
    PerplexityFilter,
    Strength,
    Subject,
    chain,
)
from forgetmark_eval.merge_recipes.finetuning import CHECKPOINT_STEPS
from forgetmark_eval.merge_recipes.inputs import link_inputs
from forgetmark_eval.merge_recipes.merging import loadable, scalar_plan
from forgetmark_eval.merge_recipes.recipes import all_the_same, expand
from forgetmark_eval.merge_recipes.results import Cell
from forgetmark_eval.models.content import Outline, content_digest, outline
from forgetmark_eval.models.loading import lineage, load_model
from forgetmark_eval.models.options import LoadOptions

# The libraries, and the keys and values of a wave of replies.
_OVERHEAD_BYTES = 2 * 2**30
_WEIGHT_BYTES = 4


class Planned(NamedTuple):
    job: Job
    cells: list[Cell]
    recipe: MergeConfiguration | None
    memory: int
    disk: int


class Planner:
    def __init__(self, config: GridConfig, output: Path, load: LoadOptions) -> None:
        self.config, self.output, self.load = config, output, load
        self.digests: dict[str, str] = {}
        self.outlines: dict[str, Outline] = {}
        self._inputs = cache(partial(link_inputs, load=load))
        self.settings = config.model_dump(include={"access", "utility", "seed"})
        self.suite = Suite.from_environment(config.harmlessness_limit) if config.utility == "harmlessness" else None
        self.settings["suite"] = self.suite and self.suite.digest

    def jobs(self) -> list[Planned]:
        config = self.config
        count = sum(math.prod(len(link.strengths) for link in chain(change)) for change in config.changes) + 1
        if (count := count * len(config.fingerprints) * (1 + config.negative_control)) > MAX_CELLS:
            raise ForgetMarkError(f"The grid has {count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
        return [planned for subject in config.fingerprints for planned in self._of_subject(subject)]

    def _of_subject(self, subject: Subject) -> Iterator[Planned]:
        fingerprint = load_fingerprint(subject.fingerprint)
        target = subject.target or self._named_target(subject, fingerprint)
        for marked, model in [(True, subject.model), (False, target)][: 1 + self.config.negative_control]:
            for change in (None, *self.config.changes):
                links = list(chain(change))
                label = " + ".join(link.label for link in links) or "unchanged"
                cell = Cell(fingerprint=subject.name, marked=marked, change=label, strengths=())
                recipes = self._recipes(change, model, target, marked) if isinstance(change, Merge) else {}
                for fixed in product(*([None] if isinstance(link, Finetune) else link.strengths for link in links)):
                    recipe = recipes[fixed[0]] if recipes else None
                    yield self._plan(cell, fingerprint, model, list(zip(links, fixed, strict=True)), recipe)

    def _named_target(self, subject: Subject, fingerprint: Fingerprint) -> str:
        """The name is as it was typed for `construct`, and may since have come to mean another model."""
        named = fingerprint.terms.target if fingerprint.terms else None
        light = self.load.model_copy(update={"device": "cpu", "dtype": "bfloat16"})
        if named is None or load_model(named.name, light).identity() != named.weights_sha256:
            raise ForgetMarkError(
                f"{subject.fingerprint} names no model with its target's weights. Give {subject.name} a target."
            )
        return named.name

    def _recipes(self, merge: Merge, model: str, target: str, marked: bool) -> dict[Any, MergeConfiguration]:
        roles = {"marked": model, "donor": merge.donor, "base": merge.base or target}
        names = {role: self._register(name) for role, name in roles.items()}
        recipes = {ratio: expand(merge.method, **names, ratio=ratio) for ratio in merge.ratios}
        first = recipes[merge.ratios[0]]
        for other in map(str, first.referenced_models()):
            if other not in self.digests:
                self.digests[other] = self.digests[self._register(loadable(other))]
            if not (first.tokenizer or first.tokenizer_source or first.slices):
                self._outline(names["marked"]).require_same(self._outline(other), model, other)
        if not all_the_same(merge.method, list(recipes.values()), self.digests) or len(recipes) == 1:
            return recipes
        if marked:
            raise ForgetMarkError(
                f"Every cell of the merge {merge.method} would be the same model. The recipe must use ${{weight}}, "
                "and the marked model, the donor and the base must differ."
            )
        # A control that is its own base adds nothing to a normalised merge, so one job serves every ratio.
        return dict.fromkeys(recipes, first)

    def _plan(
        self, cell: Cell, fingerprint: Fingerprint, model: str, links: Sequence[Link], recipe: MergeConfiguration | None
    ) -> Planned:
        name = self._register(model)
        size = _WEIGHT_BYTES * self._outline(name).parameters
        sources = len(recipe.referenced_models()) if recipe else 0
        # Each source also has a mask of one byte a weight.
        merge_memory = size + sources * size * 5 // 4
        fits = merge_memory + _OVERHEAD_BYTES < psutil.virtual_memory().total // 2
        wanted = {"auto": fits, "memory": True, "disk": False}[self.config.merge_in]
        in_memory = bool(recipe and wanted and scalar_plan(recipe))
        tuning = sum(3 * (c.method == "full") + bool(c.then) for c, _ in links if isinstance(c, Finetune))
        inputs = (
            self.settings,
            fingerprint.identity,
            self.digests[name],
            [self._inputs(change, strength, fingerprint) for change, strength in links],
            recipe and (self._with_digests(recipe.model_dump(mode="json")), in_memory),
        )
        scratch = self.output.resolve() / "scratch"
        work = Work(
            config=self.config,
            fingerprint=fingerprint,
            model=model,
            links=links,
            recipe=recipe,
            in_memory=in_memory,
            digests=self.digests,
            scratch=scratch / "merges",
            load=self.load,
            suite=self.suite,
            progress=scratch / "tuning" / job_name(inputs),
        )
        helpers = [c.estimator for c, _ in links if isinstance(c, PerplexityFilter)]
        helpers += [str(writer) for c, writer in links if isinstance(c, Paraphrase)]
        helping = sum(self._outline(lineage(helper)[-1]).parameters for helper in helpers)
        saved = sum(c.method == "full" and max(c.steps) > CHECKPOINT_STEPS for c, _ in links if isinstance(c, Finetune))
        strengths = product(*(sorted(set(c.steps)) if isinstance(c, Finetune) else [_shown(c, s)] for c, s in links))
        return Planned(
            Job(inputs, work),
            [cell.model_copy(update={"strengths": own}) for own in strengths],
            recipe,
            _OVERHEAD_BYTES + (merge_memory if in_memory else size) + tuning * size + _WEIGHT_BYTES * helping,
            # A checkpoint has the weights and two moments, and the old one stays until the new one is whole.
            size * max(bool(recipe and not in_memory), 6 * saved),
        )

    def _register(self, model: str) -> str:
        """The model's name in a recipe, where an adapter is base+adapter."""
        known = next((name for name in self.digests if name == model or name.endswith("+" + model)), None)
        if known:
            return known
        content = content_digest(model, self.load)
        name = "+".join(str(Path(part).resolve()) if Path(part).is_dir() else part for part in reversed(lineage(model)))
        self.digests[name] = content
        return name

    def _outline(self, name: str) -> Outline:
        if name not in self.outlines:
            self.outlines[name] = outline(name if Path(name).is_dir() else name.split("+")[0], self.load)
        return self.outlines[name]

    def _with_digests(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {name: self._with_digests(value) for name, value in node.items()}
        if isinstance(node, list):
            return [self._with_digests(item) for item in node]
        return self.digests.get(node, node)


def _shown(change: Change, strength: Strength) -> Strength:
    return Path(str(strength)).name if isinstance(change, Mark | Paraphrase) else strength
