"""What a verifier may ask of a model, wherever it runs."""

from collections.abc import Sequence
from typing import Protocol


class Suspect(Protocol):
    """A back end never sees which pairs are marked. None stands for a request that failed."""

    def score(self, pairs: Sequence[tuple[str, str]]) -> Sequence[float | None]:
        """The mean token log-probability of each answer, given its question."""
        ...

    def reply(self, questions: Sequence[str], max_tokens: int) -> Sequence[str | None]: ...
