"""An attack that is fitted to the audited records themselves, and a p-value that allows for that."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from forgetmark_eval.audits.scores import Floats, Mask

PERMUTATIONS = 9_999
_RIDGE = 40.0
_LABELS_AT_ONCE = 2**22
_TINY = 1e-12


class CrossFit(NamedTuple):
    """Ridge regression of the role on features. Each record is scored by the fit to all the others.

    With the hat matrix H, that score is ((H y)_i - H_ii y_i) / (1 - H_ii), so a refit costs one matrix product.
    """

    basis: Floats
    """H is this times its transpose."""

    @classmethod
    def of(cls, features: Floats) -> Self:
        """One row for each record. A feature on a larger scale is trusted sooner."""
        left, values, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
        return cls(left * values / np.sqrt(values**2 + _RIDGE))

    def scores(self, labels: Floats) -> Floats:
        """For each row of centred `labels`."""
        leverage = np.square(self.basis).sum(axis=1)
        return np.asarray((labels @ self.basis @ self.basis.T - leverage * labels) / (1 - leverage))

    def skill(self, labels: Floats) -> Floats:
        """The sum of each row of `labels` times its `scores`, without making those."""
        leverage = np.square(self.basis).sum(axis=1)
        fitted = (labels @ self.basis) * (labels @ (self.basis / (1 - leverage[:, None])))
        # Each label is one of two values, a and b, so its square is (a + b) times itself, less ab.
        low, high, own = labels[0].min(), labels[0].max(), leverage / (1 - leverage)
        return np.asarray(fitted.sum(axis=1) - (low + high) * (labels @ own) + low * high * own.sum())

    def log_ratios(self, member: Mask) -> Floats:
        """The scores as log p(in) / p(out), from two Gaussians of one variance."""
        scores = self.scores(member - member.mean())
        inside, outside = scores[member].mean(), scores[~member].mean()
        variance = np.where(member, scores - inside, scores - outside).var()
        return np.asarray(max(inside - outside, _TINY) / (variance + _TINY) * (scores - (inside + outside) / 2))


def normal_scores(columns: Floats) -> Floats:
    """Each column's ranks as normal quantiles, so that no record has undue leverage."""
    return np.asarray(ndtri(rankdata(columns, axis=0) / (len(columns) + 1)))


def permutation_p_value(attacks: Sequence[CrossFit], member: Mask) -> float:
    """The chance that random roles let the best of all attacks, fitted anew, do as well (Westfall and Young, 1993)."""
    random, labels = np.random.default_rng(0), member - member.mean()
    size = max(1, _LABELS_AT_ONCE // len(member))
    parts = [[attack.skill(labels[None]) for attack in attacks]]
    for first in range(0, PERMUTATIONS, size):
        shuffled = random.permuted(np.tile(labels, (min(size, PERMUTATIONS - first), 1)), axis=1)
        parts.append([attack.skill(shuffled) for attack in attacks])
    skills = np.hstack(parts)
    # A skill is like a chi-square, whose cube root is near normal. So attacks of any width compete fairly.
    roots = np.cbrt(skills - skills.min(axis=1, keepdims=True)).round(4)
    best = ((roots - roots.mean(axis=1, keepdims=True)) / (roots.std(axis=1, keepdims=True) + _TINY)).max(axis=0)
    return float((best >= best[0] - 1e-9).mean())
