"""The configs of `cascade` and `audit run`."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.audits.scores import MAX_STAGES
from forgetmark_eval.files.configs import FilePath, Location, known
from forgetmark_eval.hashing import file_digest
from forgetmark_eval.registry import Registry
from forgetmark_eval.schema import Record

if TYPE_CHECKING:
    from forgetmark_eval.audits.unlearning.mechanisms import Mechanism

_SHIPPED = "forgetmark_eval.audits.unlearning.mechanisms"
MECHANISMS: Registry[Mechanism] = Registry(
    "mechanism", base=f"{_SHIPPED}:Mechanism", shipped=[_SHIPPED, "forgetmark_eval.audits.unlearning.command"]
)
MechanismName = Annotated[str, AfterValidator(lambda reference: known(MECHANISMS, reference) and reference)]
"""A name or MODULE:NAME. It stays as it was written, so that a worker can resolve it too."""
Ids = list[str] | FilePath
"""A list, or a text file with one id a line."""

MAX_SHADOWS = 1_000


class _Section(Record):
    model_config = Record.model_config | {"coerce_numbers_to_str": True}


class Columns(_Section):
    text: str | None = None
    label: str | None = None
    labels: dict[str, str] | None = None
    """The word that the model answers with, for each value of the label column."""
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    """Only `audit releases` and `audit canaries` read chats."""
    id: str | None = None
    """By default, an example's id is its row number from 0."""


class Data(Columns):
    source: Location
    subset: str | None = None
    split: str = "train"
    rows: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = {name for name in ("text", "label", "labels", "prompt", "response", "messages") if getattr(self, name)}
        if given not in ({"text", "label"}, {"text", "label", "labels"}, {"prompt", "response"}):
            raise ValueError("name either the text and label columns, or the prompt and response columns")
        return self


class Training(_Section):
    epochs: int = Field(default=4, ge=0, le=1000)
    learning_rate: float = Field(default=3e-5, gt=0)
    batch_size: int = Field(default=16, ge=1)


class Unlearning(Training):
    epochs: int = Field(default=1, ge=1, le=1000)
    learning_rate: float = Field(default=2e-5, gt=0)
    alpha: float = Field(default=0.85, ge=0, lt=1)
    """The weight of the retain loss in GA-GDR."""


class LoraUnlearning(Unlearning):
    learning_rate: float = Field(default=1e-3, gt=0)
    rank: int = Field(default=8, ge=1, le=512)


class Npo(Unlearning):
    beta: float = Field(default=0.1, gt=0)
    """The inverse temperature: the higher, the sooner an example counts as forgotten."""


class SimNpo(Npo):
    beta: float = Field(default=2.5, gt=0)


class Command(_Section):
    """The provider's own program, which is run without a shell."""

    words: tuple[str, ...]
    folder: Path

    def inputs(self) -> list[str]:
        """An edited script makes other stages."""
        paths = [self.folder / word.rpartition("=")[2] for word in self.words]
        # pathlib raises on a word that is too long to name a file.
        return [*self.words, *(file_digest(path) for path in paths if os.path.isfile(path))]  # noqa: PTH113


def _command(line: Any, info: ValidationInfo) -> Any:
    if not isinstance(line, str):
        return line
    if missing := [name for name in ("{model}", "{forget}", "{output}") if name not in line]:
        raise ValueError(f"it must hold {missing[0]}")
    return Command(words=tuple(shlex.split(line)), folder=Path(info.context or "").resolve())


class InContext(_Section):
    support: int = Field(default=4, ge=0, le=64)


class Rsd(_Section):
    weights: tuple[float, float, float, float] = (0.05, 0.95, 0.5, 0.5)
    """Forget ascent, retain descent, forget alignment, retain alignment."""
    alignment: Literal["per-sample", "batch-mean"] = "per-sample"
    teacher: str | None = None
    """The name of an earlier stage; by default, the one before."""

    @model_validator(mode="after")
    def _not_negative(self) -> Self:
        if min(self.weights) < 0:
            raise ValueError("a weight is negative")
        return self


class Recipe(_Section, Prompting):
    """How a provider trains and unlearns."""

    model: Location
    data: Data
    finetune: Training = Training()
    icul: InContext = InContext()
    lora: LoraUnlearning = LoraUnlearning()
    full: Unlearning = Unlearning()
    npo: Npo = Npo()
    simnpo: SimNpo = SimNpo()
    command: Annotated[Command, BeforeValidator(_command)] | None = None
    seed: int = Field(default=0, ge=0)

    @property
    def prompting(self) -> Prompting:
        return Prompting(prompt=self.prompt, system=self.system, chat_template=self.chat_template)

    def require_usable(self, mechanism: Mechanism) -> None:
        if mechanism.name == "command" and not self.command:
            raise ValueError("the mechanism `command` needs the field `command`")
        if mechanism.prompt and (self.system or self.chat_template):
            raise ValueError(
                f"{mechanism.name} puts one example on each line, so it takes `prompt` and no chat template"
            )

    def settings_of(self, mechanisms: Iterable[Mechanism]) -> dict[str, Any]:
        """What decides a stage, besides the original weights. Unused extras are left out, so a cascade goes on."""
        used = {"icul", "lora", "full"} | {mechanism.settings or mechanism.name for mechanism in mechanisms}
        command = {"command": self.command.inputs()} if self.command and "command" in used else {}
        return self.model_dump(include=used & {"icul", "lora", "full", "npo", "simnpo"}) | command


class CascadeConfig(Recipe):
    held_out: Location
    """Another file with the same columns, or another split of the hub data set."""
    held_out_rows: int = Field(default=1000, ge=1)
    mechanisms: tuple[MechanismName, ...] = Field(default=("icul", "lora", "full"), min_length=1)
    """Cheapest first."""
    max_accuracy_drop: float = Field(default=0.05, ge=0, le=1)
    rsd: Rsd | None = None
    requests: list[Ids] = Field(min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.mechanisms if self.data.label else set(self.mechanisms) - {"icul"}:
            self.require_usable(MECHANISMS.resolve(name))
        return self


class Stage(_Section):
    name: str = Field(min_length=1)
    mechanism: MechanismName
    deletions: int = Field(ge=1)
    """All requests so far."""
    rsd: Rsd | None = None


class Checkpoint(_Section):
    model: Location
    forget: Ids
    """All requests so far."""
    prompt: FilePath | None = None


class Target(_Section):
    trained: Ids
    stages: dict[str, Checkpoint]


class AuditConfig(Recipe):
    stages: list[Stage] = Field(min_length=1, max_length=MAX_STAGES)
    shadows: int = Field(default=10, ge=0, le=MAX_SHADOWS)
    batches: int | None = Field(default=None, ge=1)
    """Forget batches for each model; by default, enough to cover its training set."""
    target: Target | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [stage.name for stage in self.stages]
        for place, stage in enumerate(self.stages):
            if stage.name in names[:place]:
                raise ValueError(f"two stages are called {stage.name}")
            if place and stage.deletions < self.stages[place - 1].deletions:
                raise ValueError(
                    f"{stage.name} has fewer deletions than the stage before; count all requests so far, "
                    "and list the stages oldest first"
                )
            self.require_usable(mechanism := MECHANISMS.resolve(stage.mechanism))
            if stage.rsd and not (mechanism.loss and self.teacher_of(stage) in names[:place]):
                raise ValueError(f"RSD in {stage.name} needs a mechanism with a loss, and an earlier stage as teacher")
            if mechanism.prompt and not self.data.label:
                raise ValueError(f"{mechanism.name} needs labelled data")
        if self.target and set(self.target.stages) != set(names):
            raise ValueError(f"target.stages must have exactly the stages {', '.join(names)}")
        if not self.finetune.epochs:
            raise ValueError("shadows must be fine-tuned, so finetune.epochs cannot be 0")
        return self

    def teacher_of(self, stage: Stage) -> str | None:
        return (stage.rsd.teacher or self.stages[self.stages.index(stage) - 1].name) if stage.rsd else None
