"""The measurements behind the tables. Each is cached by the content of its inputs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import Verification, judge
from forgetmark_eval.harmlessness.compare import measure_harmlessness
from forgetmark_eval.harmlessness.results import Accuracy
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.merge_recipes.changes.base import Change
from forgetmark_eval.merge_recipes.grid.config import GridConfig, Subject
from forgetmark_eval.merge_recipes.grid.results import Cell, Figures
from forgetmark_eval.merge_recipes.grid.run import run_grid
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest
from forgetmark_eval.paper.config import MarkedModel, TablesConfig
from forgetmark_eval.paper.marks import Marks
from forgetmark_eval.schema import Record
from forgetmark_eval.stealth.measure import measure_stealth
from forgetmark_eval.stealth.results import Stealth
from forgetmark_eval.suspects.local import LocalSuspect
from forgetmark_eval.versions import extension_version

THRESHOLDS = (1e-1, 1e-2, 1e-3, 1e-4)


class Summary(Record):
    """Over the marked pairs. The scores of single pairs would show the split."""

    verification: Verification
    probability: float | None
    rouge: float | None
    below: list[float]
    """The share under each of THRESHOLDS."""


class Study:
    def __init__(self, config: TablesConfig, output: Path, load: LoadOptions) -> None:
        self.config, self.output, self.load = config, output, load
        self.marks = Marks(config, output / "marks", load)
        self._digest = cache(partial(content_digest, options=load))

    def summary(self, model: str, fingerprint: Path) -> Summary:
        return Summary.model_validate(self._cached(partial(self._summarize, model, fingerprint), fingerprint, [model]))

    def accuracy(self, mark: MarkedModel) -> Accuracy:
        config, folder = self.config, self.output / "cache"
        result = measure_harmlessness(
            mark.model, config.model, limit=config.harmlessness_limit, cache_folder=folder, load=self.load
        )
        assert result.mean
        return result.mean

    def stealth(self, mark: MarkedModel) -> Stealth:
        config = self.config
        settings = config.model_dump(include={"estimators", "prompts", "forced_tokens"})
        run = partial(measure_stealth, mark.model, mark.fingerprint, before=config.model, load=self.load, **settings)
        more = (config.forced_tokens, config.prompts and read_keys(config.prompts))
        models = (mark.model, config.model, *config.estimators)
        return Stealth.model_validate(self._cached(run, mark.fingerprint, models, more))

    def grid(
        self, name: str, changes: list[Change], access: Literal["gray", "likelihoods"]
    ) -> list[tuple[Cell, Figures]]:
        subjects = [
            Subject(name=scheme, target=self.config.model, **self.marks.mark(scheme).model_dump())
            for scheme in self.config.schemes
        ]
        config = GridConfig(fingerprints=subjects, changes=changes, access=access, negative_control=False)
        cells = run_grid(config, self.output / name, load=self.load).cells
        if errors := [cell.error for cell in cells if cell.error]:
            raise ForgetMarkError(f"{len(errors)} cells of {name} failed. Run again to retry them. {errors[0]}")
        return [(cell, cell.figures) for cell in cells if cell.figures]

    def _summarize(self, source: str, path: Path) -> Summary:
        model, fingerprint = load_model(source, self.load), load_fingerprint(path)
        transcript = ask(LocalSuspect.of(model, fingerprint.template), fingerprint, likelihoods=True)
        seen = Observation.of(fingerprint, transcript)
        figures = seen.log_probabilities, seen.rouge
        scores, rouge = (column[np.array(fingerprint.marked) & ~np.isnan(column)] for column in figures)
        return Summary(
            verification=judge(fingerprint, transcript),
            probability=np.exp(scores).mean() if len(scores) else None,
            rouge=rouge.mean() if len(rouge) else None,
            below=[(np.exp(scores) < threshold).mean() for threshold in THRESHOLDS if len(scores)],
        )

    def _cached(self, run: Callable[[], Record], fingerprint: Path, models: Sequence[str], more: Any = None) -> Any:
        opened = load_fingerprint(fingerprint)
        inputs = (more, opened.identity, extension_version(opened.method), [self._digest(model) for model in models])
        return Cache(self.output / "cache").value(inputs, lambda: run().model_dump())
