"""Test any back end: on all pairs at once, or in a few committed looks that spend fewer keys. Imports no torch."""

import math
from collections.abc import Sequence

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.observation import Observation, observe
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.fingerprint.verdict import Verification, judge
from forgetmark_eval.models.suspect import Suspect

_SILENT = (
    "A whole batch of keys got no usable answer, so no more were sent. "
    "Run again if the server was down, or raise --reasoning-tokens if its model reasons first."
)
_FIRST_LOOK = 60
# What the paper's authors use with their pair files.
_PAIR_FILE_REPLY_TOKENS = 200


def examine(
    suspect: Suspect, fingerprint: Fingerprint, *, likelihoods: bool, exploratory: bool = False, among: int = 1
) -> Verification:
    seen = question(suspect, fingerprint, likelihoods=likelihoods)
    return judge(fingerprint, seen, exploratory=exploratory, among=among)


def question(suspect: Suspect, fingerprint: Fingerprint, *, likelihoods: bool, replies: bool = True) -> Observation:
    return _observe(suspect, fingerprint, fingerprint.pairs, likelihoods, replies)


def all_looks(fingerprint: Fingerprint) -> list[int]:
    """After how many keys the test is made. Stored evidence depends on this rule."""
    count = len(fingerprint.pairs)
    early = fingerprint.terms is not None and count > _FIRST_LOOK
    return sorted({_FIRST_LOOK, math.isqrt(_FIRST_LOOK * count), count}) if early else [count]


def looks_within(fingerprint: Fingerprint, max_keys: int | None) -> list[int]:
    """A budget ends at a committed look. Otherwise choosing the budget would be choosing when to stop."""
    looks = all_looks(fingerprint)
    if max_keys is not None and max_keys < looks[0]:
        raise ForgetMarkError(f"The first test comes after {looks[0]} keys. Raise --max-keys to that.")
    return [look for look in looks if max_keys is None or look <= max_keys]


def examine_in_looks(
    suspect: Suspect, fingerprint: Fingerprint, *, likelihoods: bool, max_keys: int | None, among: int = 1
) -> Verification:
    """Stop at the first look that gives a match. Every look counts against the threshold, taken or not."""
    seen, asked = np.full((len(Observation._fields), len(fingerprint.pairs)), np.nan), 0
    for look in looks_within(fingerprint, max_keys):
        places = list(fingerprint.query_order[asked:look])
        pairs = [fingerprint.pairs[place] for place in places]
        seen[:, places], asked = _observe(suspect, fingerprint, pairs, likelihoods, replies=True), look
        result = judge(fingerprint, Observation(*seen), looks=len(all_looks(fingerprint)), among=among)
        if np.isnan(seen[:, places]).all():
            return result.model_copy(update={"n_asked": asked, "verdict": "inconclusive", "reason": _SILENT})
        if result.verdict == "match":
            break
    return result.model_copy(update={"n_asked": asked})


def _observe(
    suspect: Suspect, fingerprint: Fingerprint, pairs: Sequence[tuple[str, str]], likelihoods: bool, replies: bool
) -> Observation:
    limit = fingerprint.terms.reply_tokens if fingerprint.terms else _PAIR_FILE_REPLY_TOKENS
    if fingerprint.baseline:
        # Scoring would hand the suspect the secret replies, which it could then repeat.
        return observe(suspect, pairs, likelihoods=False, reply_tokens=limit, baseline=fingerprint.baseline)
    return observe(suspect, pairs, likelihoods=likelihoods, reply_tokens=limit if replies else None)
