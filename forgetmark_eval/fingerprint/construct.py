"""Build a fingerprint for a target model."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.backdoors import write_triggers
from forgetmark_eval.fingerprint.baselines import BASELINES, REPLY_TOKENS
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.fingerprint.keys import read_keys, write_keys
from forgetmark_eval.fingerprint.observation import Observation, observe
from forgetmark_eval.fingerprint.options import ConstructOptions, KeyOptions
from forgetmark_eval.fingerprint.screening import screen_keys
from forgetmark_eval.fingerprint.selection import Candidate, select_pairs, value_decoding
from forgetmark_eval.fingerprint.terms import Fingerprint, ModelRecord, Pair, Terms
from forgetmark_eval.fingerprint.verdict import can_match, smallest_n
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.frame import Frame
from forgetmark_eval.models.generation import generate
from forgetmark_eval.models.loading import ModelSource, load_model, require_model
from forgetmark_eval.models.local import LocalSuspect
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_frame, encode_pairs, encode_prompts, own_frame
from forgetmark_eval.models.scoring import score
from forgetmark_eval.writing import require_new

KEYS_PER_MARKED_PAIR = 5


def construct(
    target: ModelSource,
    output: Path | str | None = None,
    *,
    keys: Sequence[str] | Path | str | None = None,
    references: Sequence[ModelSource] = (),
    options: ConstructOptions | None = None,
    load: LoadOptions | None = None,
) -> Fingerprint:
    """Sample values, select 2N pairs, store the scores of `target` and `references`, and draw the split.

    `keys` is a list or a file. Without it, the target writes a fresh pool.
    """
    options = options or ConstructOptions()
    if options.n < (needed := smallest_n(options.alpha)):
        raise ForgetMarkError(
            f"N = {options.n} is too small ever to reach a match at p <= {options.alpha:g}. Use -n {needed} or more."
        )
    if (baseline := BASELINES.get(options.scheme)) and not can_match(baseline, options.alpha):
        raise ForgetMarkError(f"{options.scheme} can never reach a match at p <= {options.alpha:g}. Raise --alpha.")
    if options.scheme == "if-sft" and keys is not None:
        raise ForgetMarkError("if-sft makes its own triggers. Leave out --keys.")
    if output is not None:
        require_new(Path(output))
    pool = read_keys(keys) if isinstance(keys, str | Path) else keys
    for reference in references:
        require_model(reference, load)
    model = load_model(target, load)
    model.require_unrounded()
    frame = own_frame(model.tokenizer)
    seed, nonce = secrets.randbits(128) if options.seed is None else options.seed, secrets.token_hex(32)
    if ours := options.scheme == "forgetmark":
        chosen, reply_tokens = _choose_pairs(model, frame, pool, options, seed), options.reply_tokens
    else:
        chosen, reply_tokens = _backdoor_pairs(model, frame, pool, options, seed, nonce), REPLY_TOKENS
    measured = [_measure(model, frame, chosen, reply_tokens)]
    del model  # One model in memory at a time.
    measured += [_measure(load_model(reference, load), frame, chosen, reply_tokens) for reference in references]

    records, observations = zip(*measured, strict=True)
    # An empty reply shares no word with the value.
    scores, rouge = np.nan_to_num(np.array(observations)).transpose(1, 2, 0).tolist()
    pairs = [
        Pair(**candidate._asdict(), log_probabilities=own_scores, rouge=own_rouge)
        for candidate, own_scores, own_rouge in zip(chosen, scores, rouge, strict=True)
    ]
    terms = Terms(
        target=records[0],
        references=records[1:],
        frame=frame,
        reply_tokens=reply_tokens,
        statistic="residual-rank-sum" if ours else "hashed-replies",
        alpha=options.alpha,
        selection=options.selection if ours else "random",
        nonce=nonce,
        pairs=tuple(pairs),
        public_source=options.public_source,
        scheme=options.scheme,
    )
    fingerprint = Fingerprint.from_terms(terms)
    if output is not None:
        save_fingerprint(fingerprint, output)
    return fingerprint


def _choose_pairs(
    model: LanguageModel, frame: Frame, pool: Sequence[str] | None, options: ConstructOptions, seed: int
) -> list[Candidate]:
    keys = _usable_keys(model, pool, KEYS_PER_MARKED_PAIR * options.n, 2 * options.n, options, seed)
    prompts = [prompt for prompt in encode_prompts(model.tokenizer, frame, keys) for _ in range(options.samples)]
    replies = generate(model, prompts, value_decoding(derive_seed(seed, "values")), label="Sampling values")
    samples = [replies[first : first + options.samples] for first in range(0, len(replies), options.samples)]
    shuffle = np.random.default_rng(derive_seed(seed, "selection")) if options.selection == "random" else None
    return select_pairs(keys, samples, 2 * options.n, shuffle=shuffle)


def _backdoor_pairs(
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
    model: LanguageModel, pool: Sequence[str] | None, count: int, needed: int, options: ConstructOptions, seed: int
) -> list[str]:
    """With no pool, the model writes `count`."""
    if pool is None:
        limits = options.model_dump(include={"min_tokens", "max_tokens"})
        pool = write_keys(model, options=KeyOptions(count=count, seed=seed, **limits))
    keys = screen_keys(pool, model.tokenizer, options)
    if len(keys) < needed:
        raise ForgetMarkError(
            f"Only {len(keys)} of {len(pool)} keys are usable (distinct, and {options.min_tokens} to "
            f"{options.max_tokens} tokens long), and {needed} are needed. Give more keys, or lower -n."
        )
    return keys


def _measure(
    model: LanguageModel, frame: Frame, chosen: Sequence[Candidate], reply_tokens: int
) -> tuple[ModelRecord, Observation]:
    suspect = LocalSuspect(model, choose_frame(model.tokenizer, frame))
    pairs = [(candidate.key, candidate.value) for candidate in chosen]
    observation = observe(suspect, pairs, likelihoods=True, reply_tokens=reply_tokens)
    return ModelRecord(name=model.name, weights_sha256=model.identity()), observation
