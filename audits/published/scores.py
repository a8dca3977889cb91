"""From what models predict at each token to scores for each record. No score knows a record's role."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from forgetmark_eval.audits.attacks.cross_fit import normal_scores
from forgetmark_eval.audits.scores import Floats, Indices

CONTEXT, QUESTION, ANSWER = range(3)
_LEAST_LIKELY = 0.2
# The fit trusts these columns sooner than those that only adjust them.
_MAIN_WEIGHT = 2.0
# Min-K%++ has too few tokens to choose from in an answer as short as this.
_LABEL_TOKENS = 4
_LEAST_SPREAD = 0.3
_TINY = 1e-9


class Tokens(NamedTuple):
    """Every scored token of every record."""

    record: Indices
    id: Indices
    part: Indices
    place: Indices
    n_records: int


class Readings(NamedTuple):
    """What one model says at each of those tokens."""

    log_odds: Floats
    mean: Floats
    spread: Floats
    """The mean and standard deviation of the log-probability of a token that the model draws."""
    top: Floats
    """The log-probability of its likeliest token."""

    @property
    def log_probability(self) -> Floats:
        return -np.logaddexp(0, -self.log_odds)


class Scorer:
    """Each method gives a row for each record. The first column is the lead score, which needs no fit."""

    def __init__(self, tokens: Tokens, stages: Sequence[Readings], references: Sequence[Readings]) -> None:
        """The last of the `references` is the closest to the stages."""
        self.stages, self._references = stages, references
        self._answers, self._questions = _Part(tokens, ANSWER), _Part(tokens, QUESTION)
        self.of_stage, self.of_change = cache(self._of_stage), cache(self._of_change)

    def of_reference(self, readings: Readings) -> Floats:
        return normal_scores(np.column_stack([*self._answers.alone(readings), *self._questions.alone(readings)]))

    def between_references(self) -> Floats:
        return self._gains(self._references[-1], self._references[:-1])

    def _of_stage(self, stage: int) -> Floats:
        readings, references = self.stages[stage], self._references
        adjusting = [self.of_reference(one) for one in (readings, *references)]
        adjusting.append(
            normal_scores(np.column_stack([self._answers.counts, self._answers.mean(self._answers.rarity)]))
        )
        if references:
            return np.hstack([self._gains(readings, references), *adjusting])
        min_k, odds, *_ = self._answers.alone(readings)
        return np.hstack([_main([min_k, odds] if self._answers.counts.mean() > _LABEL_TOKENS else [odds]), *adjusting])

    def _of_change(self, first: int, second: int) -> Floats:
        return self._gains(self.stages[second], [*self._references, self.stages[first]])

    def _gains(self, readings: Readings, references: Sequence[Readings]) -> Floats:
        """A provider may have trained on its questions too."""
        of_questions = normal_scores(np.column_stack(self._questions.gains(readings, references)))
        return np.hstack([_main(self._answers.gains(readings, references)), of_questions])


def _main(scores: Sequence[Floats]) -> Floats:
    """Their sum, each of them, and the squares that show a change in either direction."""
    columns = normal_scores(np.column_stack(scores))
    columns = np.hstack([normal_scores(columns.sum(axis=1, keepdims=True)), columns])
    return np.hstack([columns, _MAIN_WEIGHT * columns[:, 1:], columns[:, 1:] ** 2 / 2])


class _Part:
    """The tokens of all answers, or of all questions."""

    def __init__(self, tokens: Tokens, part: int) -> None:
        self._rows = np.flatnonzero(tokens.part == part)
        self._record, self._size = tokens.record[self._rows], tokens.n_records
        self._place, self.counts = tokens.place[self._rows], np.bincount(self._record, minlength=self._size)
        own = tokens.id[self._rows].astype(np.int64)
        previous = np.where(np.diff(self._record, prepend=-1) == 0, np.roll(own, 1), -1)
        self._peers = [_Peers(key, self._record) for key in (own, previous, previous << 32 | own)]
        self.rarity = (1 + self._peers[0].others) ** -0.25

    def mean(self, values: Floats) -> Floats:
        return np.bincount(self._record, values, self._size) / np.maximum(self.counts, 1)

    def total(self, values: Floats) -> Floats:
        """Scaled so that long and short records vary alike."""
        return np.asarray(self.mean(values) * np.sqrt(self.counts))

    def alone(self, readings: Readings) -> list[Floats]:
        """Min-K%++ (Zhang et al., 2025), the log-odds beside those of the same tokens elsewhere, loss and entropy."""
        own = self._own(readings)
        surprises = (own.log_probability - own.mean) / (own.spread + _TINY)
        order = np.lexsort((surprises, self._record))
        rank = np.arange(len(order)) - (self.counts.cumsum() - self.counts)[self._record]
        kept = np.maximum(1, (_LEAST_LIKELY * self.counts).astype(int))
        min_k = np.bincount(self._record, surprises[order] * (rank < kept[self._record]), self._size) / kept
        odds = own.log_odds - self._peers[0].mean(own.log_odds)
        return [min_k, *map(self.mean, (odds, own.log_probability, own.mean))]

    def gains(self, readings: Readings, references: Sequence[Readings]) -> list[Floats]:
        """How much likelier each record has become, beyond what the same tokens gained in the other records."""
        own, theirs = self._own(readings), [self._own(one) for one in references]
        if not len(self._rows):
            return [np.zeros(self._size)]
        gain, odds_gain = own.log_probability - theirs[-1].log_probability, own.log_odds - theirs[-1].log_odds
        guides = [np.ones(len(gain)), np.log(self.rarity), np.log1p(self._place)]
        for one in theirs:
            score = one.log_probability
            guides += [*one, score, score**2, score * one.mean]
        return [
            self.total(gain - self._peers[0].mean(gain)),
            self.total(self._unexplained(gain, guides) * self.rarity),
            self.total(self._unexplained(odds_gain, guides)),
        ]

    def _unexplained(self, values: Floats, guides: list[Floats]) -> Floats:
        """What the guides and the peers leave of each token's value, in units of its expected size."""
        errors = values - _fitted(values, np.array(guides))
        # Where all tokens are alike, the mean of the others only mirrors a token's own error, and would hide it.
        means = [mean for peers in self._peers if (mean := peers.mean(errors)) @ errors > 0]
        design = np.array([*guides, *means])
        sizes = np.abs(values - _fitted(values, design))
        spread = np.maximum(_fitted(sizes, design), _LEAST_SPREAD * sizes.mean()) + _TINY
        return np.asarray(values / spread - _fitted(values / spread, design / spread))

    def _own(self, readings: Readings) -> Readings:
        return Readings(*(column[self._rows].astype(float) for column in readings))


class _Peers:
    """For each token, those with the same key in other records."""

    def __init__(self, key: Indices, record: Indices) -> None:
        self._group = pd.factorize(key)[0]
        self._own = pd.factorize(self._group << 32 | record)[0]
        self.others = self._sum(np.ones(len(key)))

    def mean(self, values: Floats) -> Floats:
        """Drawn toward the mean of all tokens where the peers are few."""
        overall = values.sum() / max(1, len(values))
        return np.asarray(overall + self._sum(values - overall) / (self.others + 2))

    def _sum(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self._group, values)[self._group] - np.bincount(self._own, values)[self._own])


def _fitted(values: Floats, design: Floats) -> Floats:
    """By least squares, with one row of `design` for each guide."""
    return np.asarray(np.linalg.lstsq(design @ design.T, design @ values, rcond=1e-12)[0] @ design)
