"""Everything that enters the test, and the split and commitment that follow from it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.options import MAX_PAIRS, Selection
from forgetmark_eval.fingerprint.scheme import SCHEMES, Scheme
from forgetmark_eval.fingerprint.tranches import MAX_TRANCHES, AllowedTest, Hash, Tranche
from forgetmark_eval.hashing import digest
from forgetmark_eval.models.prompts import PromptTemplate
from forgetmark_eval.registry import NAME
from forgetmark_eval.schema import Record
from forgetmark_eval.suspects.protocol import MAX_SCORE, Sampling

SCORES = ("log_probabilities", "rouge", "samples", "first_tokens")
"""The kinds of score, as a pair stores them and as an observation has them."""
Score = Annotated[float, Field(ge=-MAX_SCORE, le=MAX_SCORE)]
# The hexadecimal lengths of the usual hashes, and so of the values of beacons and block chains.
DIGEST_LENGTHS = (32, 40, 56, 64, 96, 128)


class ModelRecord(Record):
    name: str
    weights_sha256: str


class Pair(Record):
    key: str = Field(min_length=1)
    value: str = Field(min_length=1)
    uncertainty: float
    value_nll: float
    n_tokens: int = Field(ge=1)
    """The value's length for the target's tokenizer."""
    log_probabilities: tuple[Score, ...]
    """The value's mean token log-probability under the unmarked target, then under each reference."""
    rouge: tuple[Score, ...]
    """ROUGE-L of the same models' greedy replies."""
    samples: tuple[Score, ...] = ()
    first_tokens: tuple[Score, ...] = ()
    """The same models' scores in the tests on samples and on first tokens, if the terms have `sampling`."""


class Terms(Record):
    """Fields at their defaults are not hashed. So a new field needs a default, and no default may ever change."""

    target: ModelRecord
    references: tuple[ModelRecord, ...]
    frame: PromptTemplate
    reply_tokens: int = Field(ge=1)
    statistic: Literal["stock-aware-rank-sum", "residual-rank-sum", "hashed-replies"]
    alpha: float = Field(gt=0, le=1e-3)
    selection: Selection
    nonce: Hash
    pairs: tuple[Pair, ...] = Field(min_length=2, max_length=2 * MAX_PAIRS)
    public_source: str | None = None
    """Where the public random value is to appear. Committing to it leaves the claimant no choice of values."""
    scheme: str = Field(default="forgetmark", pattern=NAME)
    licensee: str | None = None
    """Committed, so that a mark cannot be passed off as another licensee's."""
    sampling: Sampling | None = None
    tranches: tuple[Tranche, ...] = Field(default=(), max_length=MAX_TRANCHES)
    """`pairs` holds those of the tranches that are not withheld, in this order. With none, all have one split."""
    tests: tuple[AllowedTest, ...] = Field(default=(), max_length=MAX_TRANCHES**2)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        models = 1 + len(self.references)
        counts = [models, models, *[models if self.sampling else 0] * 2]
        if any([len(getattr(pair, kind)) for kind in SCORES] != counts for pair in self.pairs):
            raise ValueError("a pair does not have one stored score for each model")
        scheme = SCHEMES.get(self.scheme)
        if self.tranches or self.tests or self.sampling:
            if not scheme.has_controls or sum(one.size for one in self.tranches if one.nonce) != len(self.pairs):
                raise ValueError("the pairs do not fill the tranches")
            if not self.tests or not all(test.first <= test.last <= len(self.tranches) for test in self.tests):
                raise ValueError("the tests do not fit the tranches")
        scheme.check_terms(self)
        return self

    @property
    def numbers(self) -> tuple[int, ...]:
        """The tranche of each pair."""
        return tuple(number for number, one in enumerate(self.tranches, start=1) if one.nonce for _ in range(one.size))

    def secrets(self) -> dict[int, str]:
        """A hash of each tranche that is at hand, with the settings. Whoever lacks its nonce cannot confirm a guess."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        pairs, tranches, numbers = data.pop("pairs"), data.pop("tranches"), self.numbers
        return {
            number: digest("forgetmark tranche", data, number, one, pairs[numbers.index(number) :][: one["size"]])
            for number, one in enumerate(tranches, start=1)
            if number in numbers
        }

    def revealing(self, kept: Collection[int]) -> Self:
        """With the other tranches withheld. The commitment stays the same."""
        digests = {number: digest("forgetmark withheld", secret) for number, secret in self.secrets().items()}
        tranches = tuple(
            one if number in kept or one.digest else Tranche(size=one.size, digest=digests[number])
            for number, one in enumerate(self.tranches, start=1)
        )
        pairs = tuple(pair for pair, number in zip(self.pairs, self.numbers, strict=True) if number in kept)
        return self.model_copy(update={"tranches": tranches, "pairs": pairs})


@dataclass(frozen=True, repr=False)
class Fingerprint:
    pairs: tuple[tuple[str, str], ...]
    """(key, value), in an order that says nothing about the split."""
    marked: tuple[bool, ...]
    terms: Terms | None = None
    """None for a bare list of pairs, which has no controls."""
    commitment: str | None = None
    """Safe to publish: it binds the terms and the split, and reveals neither."""
    public_value: str | None = None
    query_order: tuple[int, ...] = ()
    """The order in which a server is asked. It is drawn apart from the split."""
    tranches: tuple[int, ...] = ()
    """The tranche of each pair, if it has any."""
    is_from_evidence: bool = field(default=False, compare=False)
    accused_weights: str | None = None
    """For a fingerprint that was taken from evidence: the digest of the weights that it says were checked."""
    method: Scheme = field(default_factory=lambda: SCHEMES.get("forgetmark"))
    """The object of its scheme."""
    path: Path | None = field(default=None, compare=False)
    """Where it was read from."""

    @classmethod
    def from_terms(cls, terms: Terms, public_value: str | None = None) -> Self:
        """The split is a function of the terms and of any public value, so nobody chooses it."""
        method, numbers = SCHEMES.get(terms.scheme), terms.numbers
        if terms.tranches:
            commitment = digest(
                "forgetmark tranches", terms.revealing(()).model_dump(mode="json", exclude_defaults=True)
            )
            # Each split depends on all the tranches, or a claimant could search for good nonces one at a time.
            seeds = [
                (numbers.count(n), digest(secret, commitment, public_value)) for n, secret in terms.secrets().items()
            ]
        else:
            secret = digest("forgetmark terms", terms.model_dump(mode="json", exclude_defaults=True))
            commitment = digest("forgetmark commitment", secret)
            seeds = [(len(terms.pairs), digest(secret, public_value) if public_value else secret)]
        marked, order = list[bool](), list[int]()
        for size, seed in seeds:
            order += [len(marked) + index for index in _shuffle(size, "forgetmark order", seed)]
            chosen = set(_shuffle(size, "forgetmark split", seed)[: size // 2 if method.has_controls else size])
            marked += [index in chosen for index in range(size)]
        return cls(
            pairs=tuple((pair.key, pair.value) for pair in terms.pairs),
            marked=tuple(marked),
            terms=terms,
            commitment=commitment,
            public_value=public_value,
            query_order=tuple(order),
            tranches=numbers,
            method=method,
        )

    @property
    def n_withheld(self) -> int:
        """The pairs of the tranches that evidence has left out."""
        return sum(tranche.size for tranche in self.terms.tranches if tranche.digest) if self.terms else 0

    @property
    def is_draft(self) -> bool:
        """It still awaits its public value, so its split is not the final one."""
        return bool(self.terms and self.terms.public_source and not self.public_value)

    @property
    def is_publicly_drawn(self) -> bool:
        return is_whole_hash(self.public_value)

    @cached_property
    def identity(self) -> str:
        return digest(self.commitment, self.public_value, self.pairs)

    @property
    def scheme(self) -> str:
        return self.method.name

    @property
    def licensee(self) -> str | None:
        return self.terms.licensee if self.terms else None

    @property
    def template(self) -> PromptTemplate | None:
        return self.terms.frame if self.terms else None

    def require_target(self, name: str, weights_sha256: str) -> None:
        if self.terms and self.terms.target.weights_sha256 != weights_sha256:
            raise ForgetMarkError(
                f"This fingerprint was made for {self.terms.target.name}, and {name} has other weights. "
                "Name the model that it was made for, or construct a fingerprint for this one. "
                "For a later release of that model, use refresh."
            )

    def require_whole(self) -> None:
        if self.n_withheld:
            raise ForgetMarkError("Evidence holds only a part of its fingerprint. Give the file that construct wrote.")

    def half(self, *, marked: bool) -> list[tuple[str, str]]:
        return [pair for pair, label in zip(self.pairs, self.marked, strict=True) if label == marked]

    def without_references(self) -> Self:
        """The same split, as if no reference had been given. It is not the committed test, so it has no commitment."""
        if self.terms is None:
            return self
        pairs = tuple(
            pair.model_copy(update={kind: getattr(pair, kind)[:1] for kind in SCORES}) for pair in self.terms.pairs
        )
        return replace(self, terms=self.terms.model_copy(update={"references": (), "pairs": pairs}), commitment=None)

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        return f"Fingerprint(pairs={len(self.pairs)}, commitment={self.commitment!r})"


def _shuffle(count: int, use: str, seed: str) -> list[int]:
    return sorted(range(count), key=lambda index: digest(use, seed, index))


def is_whole_hash(public_value: str | None) -> bool:
    """A value of another length may be a public one that was padded or cut until the split suited."""
    return len(public_value or "") in DIGEST_LENGTHS
