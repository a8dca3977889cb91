"""A grid change is one class: its fields are its config, and its methods what it does and needs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.configs import known
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import file_digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest
from forgetmark_eval.registry import Registry
from forgetmark_eval.schema import Record

_Item = TypeVar("_Item")
_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
OneOrMore = Annotated[tuple[_Item, ...], _listed, Field(min_length=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
ShareOrAll = Annotated[float, Field(gt=0, le=1)]
Strength = float | int | str | Path | None
Follow = Callable[[Served, Cache], list[Any]]
"""Applies the rest of a chain of changes, and gives the figures of each of its cells."""


class Needs(NamedTuple):
    """Besides the model itself. Memory and disk are in multiples of its size."""

    memory: int = 0
    disk: int = 0
    models: Sequence[str] = ()


class Change(Record):
    kind: str
    """A subclass gives its registered name as the default."""
    varies: ClassVar[str]
    """The name of the field that lists its strengths."""
    name: str | None = None
    then: AnyChange | None = None
    """Applied to the result of this change, at each of its own strengths."""

    @property
    def strengths(self) -> tuple[Strength, ...]:
        return tuple(dict.fromkeys(getattr(self, self.varies)))

    @property
    def label(self) -> str:
        return self.name or self.kind

    def apply(self, served: Served, strength: Any) -> Served:
        """Change the weights in place, or return the model as it is served differently."""
        raise NotImplementedError

    def inputs(self, strength: Any, fingerprint: Fingerprint, load: LoadOptions) -> Any:
        """What its result depends on: the contents of its files and models, and never their names.

        This runs before any cell does, so it is the place to refuse bad input.
        """
        fields = {name: value for name, value in self if name not in ("name", "then")} | {self.varies: strength}
        models = {name: content_digest(name, load) for name in self.needs(strength).models}
        return {name: _content(value, models) for name, value in fields.items()}

    def needs(self, strength: Any) -> Needs:
        return Needs()

    def jobs(self) -> dict[Strength, list[Strength]]:
        """The strength of each job, and those that its cells show."""
        return {one: [one.name if isinstance(one, Path) else one] for one in self.strengths}

    def run(self, served: Served, strength: Any, fingerprint: Fingerprint, cache: Cache, follow: Follow) -> list[Any]:
        """One job. A change that gives several cells at once overrides this, and resumes from `cache`."""
        return follow(self.apply(served, strength), cache)


def _kind(change: type[Change]) -> str:
    if change.model_fields["kind"].is_required() or getattr(change, "varies", None) not in change.model_fields:
        raise ForgetMarkError(f"{change.__name__} needs a default for `kind`, and the name of a field in `varies`.")
    return str(change.model_fields["kind"].default)


def _content(value: Any, models: dict[str, str]) -> Any:
    if isinstance(value, list | tuple):
        return [_content(item, models) for item in value]
    return file_digest(value) if isinstance(value, Path) else models.get(str(value), repr(value))


CHANGES = Registry[type[Change]](
    "change",
    base=f"{__name__}:Change",
    shipped=[f"{__package__}.{name}" for name in ("weights", "finetuning", "serving")],
    name_of=_kind,
    of_classes=True,
)


def _of_its_kind(data: Any, info: ValidationInfo) -> Any:
    if not isinstance(data, dict):
        return data
    if not data.get("kind"):
        raise ValueError(f"give a kind: {', '.join(CHANGES.names())}")
    fields = {name: value for name, value in data.items() if name != "kind"}
    return known(CHANGES, str(data.get("kind"))).model_validate(fields, context=info.context)


AnyChange = Annotated[SerializeAsAny[Change], BeforeValidator(_of_its_kind)]
Change.model_rebuild()


def chain(change: Change | None) -> list[Change]:
    return [change, *chain(change.then)] if change else []
