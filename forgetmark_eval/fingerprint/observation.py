"""Question a suspect. Nothing here is given the split, so no request can depend on it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.baselines import Baseline
from forgetmark_eval.fingerprint.rouge import has_run, rouge_l, words
from forgetmark_eval.fingerprint.statistics import Floats
from forgetmark_eval.models.suspect import Suspect


class Observation(NamedTuple):
    """One entry for each pair; NaN where nothing was measured."""

    log_probabilities: Floats
    rouge: Floats
    """For a baseline, 1 if the reply is the one taught and otherwise 0."""
    wording: Floats
    """A checksum of the reply, which shows when several keys got the same one."""


def comparison(baseline: Baseline | None) -> Callable[[str, str], float]:
    return (lambda value, reply: has_run(words(reply), words(value), baseline.latest_start)) if baseline else rouge_l


def observe(
    suspect: Suspect,
    pairs: Sequence[tuple[str, str]],
    *,
    likelihoods: bool,
    reply_tokens: int | None,
    baseline: Baseline | None = None,
) -> Observation:
    nothing = [None] * len(pairs)
    scores = suspect.score(pairs) if likelihoods else nothing
    if not np.isfinite([score for score in scores if score is not None]).all():
        raise ForgetMarkError("The suspect gave a NaN or infinite score. Try float32, or black-box access.")
    replies = suspect.reply([key for key, _ in pairs], reply_tokens) if reply_tokens else nothing
    # An empty reply is what many servers return for a failure, so it is missing and not forgotten.
    texts = [(reply or "").strip() for reply in replies]
    rouge = [comparison(baseline)(value, text) if text else None for (_, value), text in zip(pairs, texts, strict=True)]
    wording = [crc32(text.encode(errors="replace")) if text else None for text in texts]
    return Observation(*np.array([scores, rouge, wording], dtype=float))
