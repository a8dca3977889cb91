"""How a check is made: which keys are asked, and how many chances it gives an innocent suspect to match."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.options import MAX_FINGERPRINTS, MAX_SUSPECTS
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.tranches import AllowedTest
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.options import changing_replies

# Always two, even if one test ran: otherwise trying each kind of access in turn would raise the error rate.
TESTS = 2
_FIRST_LOOK = 60


class Procedure(Record):
    suspect: str = ""
    likelihoods: bool = True
    replies: bool = True
    in_looks: bool = False
    """A server is tested a few times on ever more keys, so that a clear case spends few."""
    max_keys: int | None = None
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    extra_names: tuple[str, ...] = ()
    """What the user added to a server's requests: body fields, and the names of headers and query parameters."""
    exploratory: bool = Field(default=False, validate_default=True)
    """The requests were not the committed ones, so the figures decide nothing."""
    among: int = Field(default=1, ge=1, le=MAX_FINGERPRINTS)
    """How many fingerprints were tried on the suspect."""
    n_suspects: int = Field(default=1, ge=1, le=MAX_SUSPECTS)
    """How many were screened together."""
    settings: dict[str, str | int | float | None] = Field(default_factory=dict)
    """How the suspect was asked, for whoever wants to ask it again."""
    commit: str | None = None
    files_sha256: dict[str, str] = Field(default_factory=dict)
    """Of weights: their commit on the hub, and what sha256sum gives for each of their files."""

    @field_validator("exploratory")
    @classmethod
    def _follows_from_extras(cls, stated: object, info: ValidationInfo) -> bool:
        """Whatever a file of evidence says: a logit_bias could frame anyone."""
        return bool(stated or changing_replies(info.data.get("extra_body", {}), info.data.get("extra_names", ())))

    @property
    def after_reasoning(self) -> bool:
        """Whether the suspect reasoned before it replied."""
        return bool(self.settings.get("reasoning_tokens")) and "thinking_off" not in self.settings

    def order(self, fingerprint: Fingerprint) -> Sequence[int]:
        """The places of the pairs, as they are asked."""
        return fingerprint.query_order if self.in_looks else range(len(fingerprint.pairs))

    def looks(self, fingerprint: Fingerprint) -> list[int]:
        """After how many keys the test may be made. Stored evidence depends on this rule."""
        count = len(fingerprint.pairs)
        if self.in_looks and fingerprint.tranches:
            return list(accumulate(Counter(fingerprint.tranches).values()))
        early = self.in_looks and fingerprint.terms is not None and count > _FIRST_LOOK
        return sorted({_FIRST_LOOK, math.isqrt(_FIRST_LOOK * count), count}) if early else [count]

    def looks_within_budget(self, fingerprint: Fingerprint) -> list[int]:
        """A budget ends at a committed look. Otherwise choosing the budget would be choosing when to stop."""
        looks = self.looks(fingerprint)
        if self.max_keys is not None and self.max_keys < looks[0]:
            raise ForgetMarkError(f"The first test comes after {looks[0]} keys. Raise --max-keys to that.")
        return [look for look in looks if self.max_keys is None or look <= self.max_keys]

    def chances(self, fingerprint: Fingerprint, test: AllowedTest | None = None) -> float:
        """The Bonferroni factor. Every look or allowed test counts, taken or not. By default the largest is meant."""
        tries = TESTS * self.among * self.n_suspects
        if not (fingerprint.terms and fingerprint.terms.tests):
            return tries * len(self.looks(fingerprint))
        weights = [allowed.weight for allowed in fingerprint.terms.tests]
        return tries * sum(weights) / (test.weight if test else max(weights))
