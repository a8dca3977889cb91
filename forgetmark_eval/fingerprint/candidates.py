"""The pairs of a new fingerprint, before any split: from a pool of keys to chosen keys and values."""

from collections.abc import Sequence

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.backdoors import write_triggers
from forgetmark_eval.fingerprint.baselines import BASELINES
from forgetmark_eval.fingerprint.keys import write_keys
from forgetmark_eval.fingerprint.options import ConstructOptions, KeyOptions
from forgetmark_eval.fingerprint.screening import screen_keys, unlike
from forgetmark_eval.fingerprint.selection import Candidate, select_pairs, value_decoding
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.frame import Frame
from forgetmark_eval.models.generation import generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.prompts import encode_pairs, encode_prompts
from forgetmark_eval.models.scoring import score

KEYS_PER_MARKED_PAIR = 5


def choose_pairs(
    model: LanguageModel,
    frame: Frame,
    pool: Sequence[str] | None,
    spent: Sequence[str],
    marked: int,
    options: ConstructOptions,
    seed: int,
) -> list[Candidate]:
    keys = _usable_keys(model, pool, KEYS_PER_MARKED_PAIR * marked, 2 * marked, options, seed, spent)
    prompts = [prompt for prompt in encode_prompts(model.tokenizer, frame, keys) for _ in range(options.samples)]
    replies = generate(model, prompts, value_decoding(derive_seed(seed, "values")), label="Sampling values")
    samples = [replies[first : first + options.samples] for first in range(0, len(replies), options.samples)]
    shuffle = np.random.default_rng(derive_seed(seed, "selection")) if options.selection == "random" else None
    return select_pairs(keys, samples, 2 * marked, shuffle=shuffle)


def backdoor_pairs(
    model: LanguageModel, frame: Frame, pool: Sequence[str] | None, options: ConstructOptions, seed: int, nonce: str
) -> list[Candidate]:
    baseline = BASELINES[options.scheme]
    if options.scheme == "if-sft":
        keys = write_triggers(baseline.n, seed)
    else:
        keys = _usable_keys(model, pool, baseline.n, baseline.n, options, seed)[: baseline.n]
    pairs = list(zip(keys, baseline.replies(keys, nonce), strict=True))
    scores = zip(pairs, score(model, encode_pairs(model.tokenizer, frame, pairs)), strict=True)
    return [Candidate(*pair, -own.log_probability, -own.log_probability, own.n_tokens) for pair, own in scores]


def _usable_keys(
    model: LanguageModel,
    pool: Sequence[str] | None,
    count: int,
    needed: int,
    options: ConstructOptions,
    seed: int,
    spent: Sequence[str] = (),
) -> list[str]:
    """With no pool, the model writes `count`."""
    if pool is None:
        limits = options.model_dump(include={"min_tokens", "max_tokens"})
        pool = write_keys(model, options=KeyOptions(count=count, seed=seed, **limits))
    keys = screen_keys(pool, model.tokenizer, options)
    if spent:
        keys = [keys[index] for index in unlike(spent, keys)]
    if len(keys) < needed:
        raise ForgetMarkError(
            f"Only {len(keys)} of {len(pool)} keys are usable (distinct, unused, and {options.min_tokens} to "
            f"{options.max_tokens} tokens long), and {needed} are needed. Give more keys, or lower -n."
        )
    return keys
