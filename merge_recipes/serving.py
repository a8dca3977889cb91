"""A model, and how its operator serves it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from forgetmark_eval.models.frame import Frame
from forgetmark_eval.models.local import LocalSuspect
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_frame, own_frame, plain_frame
from forgetmark_eval.models.suspect import Suspect


@dataclass(frozen=True)
class Served:
    model: LanguageModel
    committed: Frame | None
    seed: int
    load: LoadOptions | None = None
    """For the other models that the operator uses."""
    temperature: float = 0.0
    suppressed: int = 0
    system: str | None = None
    template: str | None = None
    """A Jinja chat template; empty for none."""
    guards: tuple[Callable[[Suspect], Suspect], ...] = ()
    """A query meets the last one first."""

    @property
    def frame(self) -> Frame:
        tokenizer = self.model.tokenizer
        if self.template is None:
            return choose_frame(tokenizer, self.committed, self.system)
        return own_frame(tokenizer, self.system, self.template) if self.template else plain_frame(self.system)

    def behind(self, guard: Callable[[Suspect], Suspect]) -> Self:
        return replace(self, guards=(*self.guards, guard))

    def suspect(self) -> Suspect:
        suspect: Suspect = LocalSuspect(self.model, self.frame, self.temperature, True, self.suppressed)
        for guard in self.guards:
            suspect = guard(suspect)
        return suspect
