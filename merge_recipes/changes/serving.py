"""Changes to how a model is served: its decoding, its prompt, and guards in front of it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from forgetmark_eval.files.configs import Location
from forgetmark_eval.files.reading import read_text
from forgetmark_eval.fingerprint.options import ESTIMATORS
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.merge_recipes.changes.base import CHANGES, Change, Needs, OneOrMore, Share, Strength
from forgetmark_eval.merge_recipes.changes.guards import Paraphrasing, Refusing
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.scoring import perplexities


@CHANGES.register
class Temperature(Change):
    kind: str = "temperature"
    varies = "values"
    values: OneOrMore[Annotated[float, Field(ge=0, le=10)]]

    def apply(self, served: Served, value: float) -> Served:
        return replace(served, temperature=value)


@CHANGES.register
class SystemPrompt(Change):
    kind: str = "system_prompt"
    varies = "texts"
    texts: OneOrMore[str]

    def apply(self, served: Served, text: str) -> Served:
        return replace(served, system=text)


@CHANGES.register
class Template(Change):
    kind: str = "template"
    varies = "templates"
    templates: OneOrMore[Location]
    """`none`, or the path of a Jinja chat template."""

    def apply(self, served: Served, source: str) -> Served:
        return replace(served, jinja=_read_template(source))

    def inputs(self, source: str, fingerprint: Fingerprint, load: LoadOptions) -> Any:
        return self.kind, _read_template(source)


def _read_template(source: str) -> str:
    return "" if source == "none" else read_text(Path(source))


@CHANGES.register
class Suppress(Change):
    kind: str = "suppress"
    varies = "tokens"
    tokens: OneOrMore[Annotated[int, Field(ge=1, le=100)]] = (1,)

    def apply(self, served: Served, count: int) -> Served:
        return replace(served, suppressed=count)


@CHANGES.register
class Refuse(Change):
    """By a hash of the query, so that asking again does not help."""

    kind: str = "refuse"
    varies = "shares"
    shares: OneOrMore[Share]

    def apply(self, served: Served, share: float) -> Served:
        def refuses(questions: Sequence[str]) -> list[bool]:
            return [derive_seed(served.seed, len(served.guards), question) < share * 2**128 for question in questions]

        return served.behind(lambda inner: Refusing(inner, refuses))


@CHANGES.register
class PerplexityFilter(Change):
    kind: str = "perplexity_filter"
    varies = "limits"
    limits: OneOrMore[Annotated[float, Field(gt=1)]]
    estimator: Location = ESTIMATORS[0]

    def apply(self, served: Served, limit: float) -> Served:
        judge = load_model(self.estimator, served.load)
        return served.behind(lambda inner: Refusing(inner, lambda keys: [p > limit for p in perplexities(judge, keys)]))

    def needs(self, limit: float) -> Needs:
        return Needs(models=[self.estimator])


@CHANGES.register
class Paraphrase(Change):
    kind: str = "paraphrase"
    varies = "writers"
    writers: OneOrMore[Location]

    def apply(self, served: Served, writer: str) -> Served:
        model = load_model(writer, served.load)
        return served.behind(lambda inner: Paraphrasing(inner, model, served.seed))

    def needs(self, writer: str) -> Needs:
        return Needs(models=[writer])

    def jobs(self) -> dict[Strength, list[Strength]]:
        return {writer: [Path(writer).name] for writer in self.writers}
