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
_TINY, _ROUNDING = 1e-12, 1e-3
_FEWEST_PICKED, _PICKED_SHARES = 10, (0, 0.01, 0.03)


class CrossFit(NamedTuple):
    """Ridge regression of the role on features. Each record is scored by the fit to all the others.

    With the hat matrix H, that score is ((H y)_i - H_ii y_i) / (1 - H_ii).
    """

    basis: Floats
    """H is this times its transpose."""

    @classmethod
    def of(cls, features: Floats) -> Self:
        """One row for each record. A feature on a larger scale is trusted sooner."""
        left, values, _ = np.linalg.svd(features - features.mean(axis=0), full_matrices=False)
        return cls(left * values / np.sqrt(values**2 + _RIDGE))

    def scores(self, labels: Floats) -> Floats:
        """For centred `labels`."""
        leverage = np.square(self.basis).sum(axis=1)
        return np.asarray((labels @ self.basis @ self.basis.T - leverage * labels) / (1 - leverage))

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
    """The chance that random roles let the best of all attacks, fitted anew, do as well (Westfall and Young, 1993).

    An attack's skill is y'Hy, the part of the roles that its fit explains.
    """
    random, labels = np.random.default_rng(0), (member - member.mean()).astype(np.float32)
    bases = np.hstack([attack.basis for attack in attacks], dtype=np.float32)
    starts = np.cumsum([0, *(attack.basis.shape[1] for attack in attacks[:-1])])
    size, parts = max(1, _LABELS_AT_ONCE // max(bases.shape)), [np.add.reduceat((labels[None] @ bases) ** 2, starts, 1)]
    for first in range(0, PERMUTATIONS, size):
        shuffled = random.permuted(np.tile(labels, (min(size, PERMUTATIONS - first), 1)), axis=1)
        parts.append(np.add.reduceat((shuffled @ bases) ** 2, starts, 1))
    # A skill is like a chi-square, whose cube root is near normal. So attacks of any width compete fairly.
    roots = np.cbrt(np.vstack(parts), dtype=float)
    best = ((roots - roots.mean(axis=0)) / (roots.std(axis=0) + _TINY)).max(axis=1)
    return float((best >= best[0] - _ROUNDING).mean())


def extremes(scores: Floats) -> list[CrossFit]:
    """Attacks that pick the few highest, or lowest, scores. A deletion that failed for a few records moves no AUC."""
    sizes = sorted({max(_FEWEST_PICKED, int(share * len(scores))) for share in _PICKED_SHARES})
    ends = [rankdata(sign * scores, method="max")[:, None] for sign in (1, -1)]
    return [CrossFit.of(1.0 * (ranks <= size)) for ranks in ends for size in sizes]
