"""Check everything that a grid needs, and list its jobs, before any of them runs."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from mergekit.config import MergeConfiguration

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.scheme import SCHEMES
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.harmlessness.suite import Suite
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.jobs.runner import Job
from forgetmark_eval.merge_recipes.changes.base import Change, Strength, chain
from forgetmark_eval.merge_recipes.changes.weights import Merge
from forgetmark_eval.merge_recipes.grid.cells import CellJob, Link
from forgetmark_eval.merge_recipes.grid.config import MAX_CELLS, GridConfig, Subject
from forgetmark_eval.merge_recipes.grid.results import Cell
from forgetmark_eval.merge_recipes.merging import as_scalar
from forgetmark_eval.merge_recipes.names import loadable, recipe_data, recipe_name, second_name
from forgetmark_eval.merge_recipes.recipes import all_the_same, expand, with_tokenizer
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import Signature, content_digest, identity_as_loaded, signature
from forgetmark_eval.models.sources import is_gguf
from forgetmark_eval.versions import extension_version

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
    def __init__(self, config: GridConfig, output: Path, load: LoadOptions | None) -> None:
        self.config, self.output, self.load = config, output, (load or LoadOptions()).in_full_precision()
        self.digests: dict[str, str] = {}
        self.signatures: dict[str, Signature] = {}
        self._known_inputs: dict[tuple[int, Strength, Fingerprint], Any] = {}
        self.settings = config.model_dump(include={"access", "utility", "seed"})
        self.suite = Suite.from_environment(config.harmlessness_limit) if config.utility == "harmlessness" else None
        self.settings["suite"] = self.suite and self.suite.digest

    def jobs(self) -> list[Planned]:
        config = self.config
        count = sum(math.prod(len(link.strengths) for link in chain(change)) for change in config.changes) + 1
        if (count := count * len(config.fingerprints) * (2 if config.negative_control else 1)) > MAX_CELLS:
            raise ForgetMarkError(f"The grid has {count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
        return [planned for subject in config.fingerprints for planned in self._of_subject(subject)]

    def _of_subject(self, subject: Subject) -> Iterator[Planned]:
        SCHEMES.resolve(subject.scheme)
        fingerprint = load_fingerprint(subject.fingerprint)
        target = subject.target or self._named_target(subject, fingerprint)
        models = {True: subject.model, False: target} if self.config.negative_control else {True: subject.model}
        for marked, model in models.items():
            for change in (None, *self.config.changes):
                links = chain(change)
                label = " + ".join(link.label for link in links) or "unchanged"
                cell = Cell(fingerprint=subject.name, marked=marked, change=label, strengths=())
                recipes = self._recipes(change, model, target, marked=marked) if isinstance(change, Merge) else {}
                for fixed in product(*(link.jobs() for link in links)):
                    recipe = recipes[fixed[0]] if recipes else None
                    yield self._plan(cell, fingerprint, model, list(zip(links, fixed, strict=True)), recipe)

    def _named_target(self, subject: Subject, fingerprint: Fingerprint) -> str:
        """The name is as it was typed for `construct`, and may since have come to mean another model."""
        named = fingerprint.terms.target if fingerprint.terms else None
        light = self.load.model_copy(update={"device": "cpu", "dtype": "bfloat16"})
        if (
            named is None
            or identity_as_loaded(named.name, load_model(named.name, light), light) != named.weights_sha256
        ):
            raise ForgetMarkError(
                f"{subject.fingerprint} names no model with its target's weights. Give {subject.name} a target."
            )
        return named.name

    def _recipes(self, merge: Merge, model: str, target: str, *, marked: bool) -> dict[Any, MergeConfiguration]:
        roles = {"marked": model, "donor": merge.donor, "base": merge.base or target}
        if packed := next(filter(is_gguf, roles.values()), None):
            raise ForgetMarkError(f"mergekit cannot read the GGUF file {packed}. Name the model that it was made from.")
        names = {role: self._register(name) for role, name in roles.items()}
        if names["donor"] == names["marked"]:
            names["donor"] = second_name(names["donor"], self.load)
            self.digests[names["donor"]] = self.digests[names["marked"]]
        recipes = {ratio: expand(merge.method, **names, ratio=ratio) for ratio in merge.ratios}
        first = recipes[merge.ratios[0]]
        sources = [str(reference) for reference in first.referenced_models()]
        for other in sources:
            if other not in self.digests:
                self.digests[other] = self.digests[self._register(loadable(other))]
        if all_the_same(merge.method, list(recipes.values()), self.digests) and len(recipes) > 1:
            if marked:
                raise ForgetMarkError(
                    f"Every cell of the merge {merge.method} would be the same model. {self._why_same(names)}"
                )
            # A control that is its own base adds nothing to a normalised merge, so one job serves every ratio.
            recipes = dict.fromkeys(recipes, first)
        if first.tokenizer or first.tokenizer_source or first.slices:
            return recipes
        ours = self._signature(names["marked"])
        for other in sources:
            ours.require_mergeable(self._signature(other), model, loadable(other))
        if all(ours.has_same_tokens(self._signature(other)) for other in sources):
            return recipes
        return {ratio: with_tokenizer(recipe, names["marked"]) for ratio, recipe in recipes.items()}

    def _why_same(self, names: dict[str, str]) -> str:
        for first, second in combinations(names, 2):
            if self.digests.get(names[first]) == self.digests.get(names[second]):
                return (
                    f"Its {first} model is also its {second} model, so the ratio has no effect. "
                    "Give one ratio, another donor, or another method such as linear."
                )
        return "The recipe must use ${weight}."

    def _plan(
        self, cell: Cell, fingerprint: Fingerprint, model: str, links: Sequence[Link], recipe: MergeConfiguration | None
    ) -> Planned:
        name = self._register(model)
        size = _WEIGHT_BYTES * self._signature(name).parameters
        sources = len(recipe.referenced_models()) if recipe else 0
        # Each source also has a mask of one byte a weight.
        merge_memory = size + sources * size * 5 // 4
        fits = merge_memory + _OVERHEAD_BYTES < psutil.virtual_memory().total // 2
        wanted = {"auto": fits, "memory": True, "disk": False}[self.config.merge_in]
        in_memory = bool(recipe and wanted and as_scalar(recipe))
        # On disk, each adapter is first written out as a whole model.
        written = 1 + sum(bool(source.lora) for source in recipe.referenced_models()) if recipe and not in_memory else 0
        inputs = (
            self.settings,
            (fingerprint.identity, extension_version(fingerprint.method)),
            self.digests[name],
            [self._inputs(change, strength, fingerprint) for change, strength in links],
            recipe and (recipe_data(recipe, self.digests), in_memory),
        )
        scratch = self.output.resolve() / "scratch"
        work = CellJob(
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
            progress=Cache(Cache(scratch / "tuning").path(inputs)),
        )
        needs = [change.needs(strength) for change, strength in links]
        helpers = _WEIGHT_BYTES * sum(self._signature(helper).parameters for one in needs for helper in one.models)
        shown = product(*(change.jobs()[strength] for change, strength in links))
        return Planned(
            Job(inputs, work),
            [cell.model_copy(update={"strengths": strengths}) for strengths in shown],
            recipe,
            _OVERHEAD_BYTES + (merge_memory if in_memory else size) + size * sum(one.memory for one in needs) + helpers,
            size * max(written, sum(one.disk for one in needs)),
        )

    def _inputs(self, change: Change, strength: Strength, fingerprint: Fingerprint) -> Any:
        """Reading and hashing a change's files is slow, and many cells share them."""
        if (key := (id(change), strength, fingerprint)) not in self._known_inputs:
            self._known_inputs[key] = change.inputs(strength, fingerprint, self.load), extension_version(type(change))
        return self._known_inputs[key]

    def _register(self, model: str) -> str:
        """The model's name in a recipe, where an adapter is base+adapter."""
        known = next((name for name in self.digests if name == model or name.endswith("+" + model)), None)
        if known:
            return known
        content = content_digest(model, self.load)
        self.digests[name := recipe_name(model)] = content
        return name

    def _signature(self, name: str) -> Signature:
        if name not in self.signatures:
            self.signatures[name] = signature(loadable(name), self.load)
        return self.signatures[name]
