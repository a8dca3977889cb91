"""A fingerprint scheme is one object: how its pairs are chosen, trained in and tested."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from forgetmark_eval.registry import Registry

if TYPE_CHECKING:
    from forgetmark_eval.fingerprint.construct.candidates import KeySource
    from forgetmark_eval.fingerprint.construct.entropy_selection import Candidate
    from forgetmark_eval.fingerprint.embed.objectives import Objective
    from forgetmark_eval.fingerprint.options import ConstructOptions, EmbedOptions
    from forgetmark_eval.fingerprint.statistics.rank_test import Floats, Labels
    from forgetmark_eval.fingerprint.terms import Terms
    from forgetmark_eval.fingerprint.verify.observation import Observation

PValues = tuple[float | None, float | None]
Reasons = tuple[str | None, str | None]
"""Each is a pair: for the test on likelihoods, and for the test on replies."""


@dataclass(frozen=True, kw_only=True)
class Scheme(ABC):
    name: str
    has_controls: ClassVar[bool]
    """Whether half of the pairs are controls. If not, all are taught, and their values are never sent."""
    conclusions: ClassVar[tuple[str, str]]
    """What a match says, and what `no_match` says."""

    @abstractmethod
    def settings(self, options: ConstructOptions, count: int, *, has_keys: bool) -> dict[str, Any]:
        """The `reply_tokens`, `statistic` and `selection` of `count` fingerprints. Refuses options that cannot work."""

    @abstractmethod
    def choose_pairs(self, source: KeySource, nonces: list[str]) -> list[Candidate]:
        """The pairs of as many fingerprints as there are nonces."""

    def check_terms(self, terms: Terms) -> None:  # noqa: B027
        """Raise ValueError for terms that a claimant could have chosen so as to frame a suspect."""

    @abstractmethod
    def objective(self, options: EmbedOptions) -> Objective: ...

    @abstractmethod
    def compare(self, value: str, reply: str) -> float:
        """How much of the value a reply gives, from 0 to 1."""

    @abstractmethod
    def p_values(self, seen: Observation, *, worst_case: bool) -> PValues:
        """Uncorrected, and None for a test with no data. In the `worst_case`, missing answers count against a match."""

    @abstractmethod
    def figures(self, seen: Observation) -> dict[str, float | None]:
        """The success rates and shifts of a `Verification`."""

    def compared_scores(self, seen: Observation) -> tuple[Floats, Labels] | None:
        """For a picture: the scores that its stronger test compared, and which of them are marked."""
        return None

    @abstractmethod
    def weaknesses(self, seen: Observation, level: float) -> Reasons:
        """Why each test could not have reached `level`, or None if it could."""

    @abstractmethod
    def blind_spots(self, seen: Observation) -> Reasons:
        """Why the answers could hide a mark from each test, although there are enough of them."""


SCHEMES = Registry[Scheme](
    "scheme",
    base=f"{__name__}:Scheme",
    shipped=["forgetmark_eval.fingerprint.schemes.forgetting", "forgetmark_eval.fingerprint.schemes.baselines"],
)
