"""The config of `grid`. Imports no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from forgetmark_eval.configs import FilePath, Location, beside_config
from forgetmark_eval.fingerprint.options import ESTIMATORS, EmbedOptions
from forgetmark_eval.schema import Record

MAX_CELLS = 10_000
Strength = float | int | str | None

_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_Share = Annotated[float, Field(gt=0, lt=1)]
_ShareOrAll = Annotated[float, Field(gt=0, le=1)]


def _recipe(name: str, info: ValidationInfo) -> str:
    path = beside_config(Path(name), info)
    return str(path.resolve()) if path.suffix else name


_File = Annotated[str, AfterValidator(lambda name, info: str(beside_config(Path(name), info)))]


class _Change(Record):
    name: str | None = None
    then: "Change | None" = None
    """Applied to the result of this change, at each of its own strengths."""

    @property
    def strengths(self) -> tuple[Strength, ...]:
        """Each kind's last field."""
        return tuple(dict.fromkeys(getattr(self, list(type(self).model_fields)[-1])))

    @property
    def label(self) -> str:
        return self.name or " ".join(str(getattr(self, part, "")) for part in ("kind", "method")).strip()


class Merge(_Change):
    kind: Literal["merge"]
    method: Annotated[str, AfterValidator(_recipe)]
    """The name of a recipe that ships, or the path of your own."""
    donor: Location
    base: Location | None = None
    """By default, the unmarked target."""
    ratios: Annotated[tuple[_ShareOrAll, ...], _OneOrMore] = Field(
        default=tuple(n / 10 for n in range(1, 10)), min_length=1
    )

    @property
    def label(self) -> str:
        return self.name or "merge " + self.method.rsplit("/", 1)[-1].removesuffix(".yaml")


class Finetune(_Change):
    kind: Literal["finetune"]
    method: Literal["lora", "full"]
    data: FilePath | None = None
    leaked: _ShareOrAll | None = None
    """The share of the fingerprint's pairs to train on, in place of `data`."""
    learning_rate: float = Field(default=1e-4, gt=0)
    batch_size: int = Field(default=4, ge=1)
    rank: int = Field(default=8, ge=1, le=512)
    max_tokens: int = Field(default=256, ge=8)
    steps: Annotated[tuple[Annotated[int, Field(ge=1, le=1_000_000)], ...], _OneOrMore] = Field(min_length=1)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.data is None) == (self.leaked is None):
            raise ValueError("give either data or leaked")
        return self

    @property
    def label(self) -> str:
        return self.name or f"finetune {self.method}" + (" on leaked pairs" if self.leaked else "")


class Mark(_Change):
    kind: Literal["mark"]
    embed: EmbedOptions = EmbedOptions()
    retention: FilePath | None = None
    fingerprints: Annotated[tuple[_File, ...], _OneOrMore] = Field(min_length=1)


class Quantize(_Change):
    kind: Literal["quantize"]
    bits: Annotated[tuple[Annotated[int, Field(ge=2, le=8)], ...], _OneOrMore] = Field(default=(8, 4), min_length=1)


class Prune(_Change):
    kind: Literal["prune"]
    shares: Annotated[tuple[_Share, ...], _OneOrMore] = Field(min_length=1)


class Temperature(_Change):
    kind: Literal["temperature"]
    values: Annotated[tuple[Annotated[float, Field(ge=0, le=10)], ...], _OneOrMore] = Field(min_length=1)


class SystemPrompt(_Change):
    kind: Literal["system_prompt"]
    texts: Annotated[tuple[str, ...], _OneOrMore] = Field(min_length=1)


class Template(_Change):
    kind: Literal["template"]
    templates: Annotated[tuple[Location, ...], _OneOrMore] = Field(min_length=1)
    """`none`, or the path of a Jinja chat template."""


class Suppress(_Change):
    kind: Literal["suppress"]
    tokens: Annotated[tuple[Annotated[int, Field(ge=1, le=100)], ...], _OneOrMore] = Field(default=(1,), min_length=1)


class Refuse(_Change):
    kind: Literal["refuse"]
    shares: Annotated[tuple[_Share, ...], _OneOrMore] = Field(min_length=1)


class PerplexityFilter(_Change):
    kind: Literal["perplexity_filter"]
    estimator: Location = ESTIMATORS[0]
    limits: Annotated[tuple[Annotated[float, Field(gt=1)], ...], _OneOrMore] = Field(min_length=1)


class Paraphrase(_Change):
    kind: Literal["paraphrase"]
    writers: Annotated[tuple[Location, ...], _OneOrMore] = Field(min_length=1)


_OfWeights = Merge | Finetune | Mark | Quantize | Prune
_OfServing = Temperature | SystemPrompt | Template | Suppress | Refuse | PerplexityFilter | Paraphrase
Change = Annotated[_OfWeights | _OfServing, Field(discriminator="kind")]


def chain(change: Change | None) -> Iterator[Change]:
    while change:
        yield change
        change = change.then


class Subject(Record):
    name: str
    fingerprint: FilePath
    model: Location
    target: Location | None = None
    """The unmarked model; by default, the one that the fingerprint names."""


class GridConfig(Record):
    fingerprints: list[Subject] = Field(min_length=1)
    changes: list[Change] = Field(min_length=1)
    access: Literal["gray", "black", "likelihoods"] = "gray"
    negative_control: bool = True
    utility: Literal["perplexity", "harmlessness"] = "perplexity"
    harmlessness_limit: int = Field(default=50, ge=1)
    merge_in: Literal["auto", "memory", "disk"] = "auto"
    seed: int = Field(default=0, ge=0, lt=2**32)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        labels = [" + ".join(link.label for link in chain(change)) for change in self.changes]
        for what, names in (("fingerprints", [one.name for one in self.fingerprints]), ("changes", labels)):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {what} are called {twice[0]!r}; give each its own name")
        if any(link.kind == "merge" for change in self.changes for link in chain(change.then)):
            raise ValueError("a merge must come first in its chain, so that its recipe runs on its own")
        return self
