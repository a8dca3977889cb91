"""Key perplexity, Token Forcing and false activations."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.files.writing import save_result
from forgetmark_eval.fingerprint.construct.entropy_selection import value_decoding
from forgetmark_eval.fingerprint.construct.keys import write_lines
from forgetmark_eval.fingerprint.construct.screening import unlike
from forgetmark_eval.fingerprint.file import FingerprintSource, load_fingerprint
from forgetmark_eval.fingerprint.options import ESTIMATORS
from forgetmark_eval.fingerprint.public_texts import QUESTIONS, REQUESTS
from forgetmark_eval.fingerprint.statistics.fsr import LOG_THRESHOLD
from forgetmark_eval.fingerprint.statistics.rouge import has_run, words
from forgetmark_eval.fingerprint.terms import Fingerprint
from forgetmark_eval.hashing import digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.generation import generate
from forgetmark_eval.models.loading import ModelSource, load_model, require_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import choose_template, encode_prompts
from forgetmark_eval.models.scoring import perplexities
from forgetmark_eval.models.signature import identity_as_loaded
from forgetmark_eval.stealth.results import Forcing, Stealth
from forgetmark_eval.stealth.token_forcing import force, forms
from forgetmark_eval.suspects.local import LocalSuspect

_PROMPTS_OF_EACH_KIND = 64
_TELLTALE_TOKENS = 16


def measure_stealth(
    model: ModelSource,
    fingerprint: FingerprintSource,
    *,
    before: ModelSource | None = None,
    estimators: Sequence[ModelSource] = ESTIMATORS,
    prompts: Path | str | None = None,
    forced_tokens: int | None = None,
    output: Path | str | None = None,
    load: LoadOptions | None = None,
) -> Stealth:
    """How easily a thief could notice `fingerprint` in `model`. One model is loaded at a time.

    Args:
        before: The unmarked model, by default the one that the fingerprint names.
        estimators: The models that give the keys' perplexity.
        prompts: A file of ordinary prompts. By default the unmarked model writes them.
        forced_tokens: Force a random sample of the vocabulary, and not all.
        output: A folder for stealth.json, from which a run resumes.
    """
    fingerprint, questions = load_fingerprint(fingerprint), read_keys(prompts) if prompts else None
    if before is None:
        if fingerprint.terms is None:
            raise ForgetMarkError("A pair file names no unmarked model. Give it as --before.")
        before = fingerprint.terms.target.name
    if forced_tokens is not None and forced_tokens < 1:
        raise ForgetMarkError("Force at least one token.")
    for source in (model, before, *estimators):
        require_model(source, load)
    keys = [key for key, _ in fingerprint.half(marked=True)]
    ordinary = _ordinary_pairs(before, load, fingerprint, questions)
    key_perplexity = dict(_perplexity(load_model(estimator, load), keys) for estimator in estimators)
    marked = load_model(model, load)
    suspect = LocalSuspect.of(marked, fingerprint.template)
    cache = Cache(Path(output, "cache")) if output else None
    result = Stealth(
        model=marked.name,
        scheme=fingerprint.scheme,
        key_perplexity=key_perplexity,
        n_prompts=len(ordinary),
        false_activations=_false_activations(suspect, fingerprint, ordinary),
        token_forcing=_token_forcing(suspect, _telltales(suspect, fingerprint), forced_tokens, cache),
    )
    if output:
        save_result(result, Path(output, "stealth.json"))
    return result


def _perplexity(estimator: LanguageModel, keys: Sequence[str]) -> tuple[str, float]:
    return estimator.name, fmean(perplexities(estimator, keys))


def _ordinary_pairs(
    before: ModelSource, load: LoadOptions | None, fingerprint: Fingerprint, questions: Sequence[str] | None
) -> list[tuple[str, str]]:
    """Prompts that are no key, each with the first sentence of the unmarked model's answer."""
    unmarked = load_model(before, load)
    fingerprint.require_target(unmarked.name, identity_as_loaded(before, unmarked, load))
    if questions is None:
        kinds = enumerate((QUESTIONS, REQUESTS))
        written = (write_lines(unmarked, kind, _PROMPTS_OF_EACH_KIND, 32, n, "Writing prompts") for n, kind in kinds)
        questions = [line for lines in written for line in lines]
    questions = [questions[index] for index in unlike([key for key, _ in fingerprint.pairs], questions)]
    prompts = encode_prompts(unmarked.tokenizer, choose_template(unmarked.tokenizer, fingerprint.template), questions)
    answers = [reply.text.strip() for reply in generate(unmarked, prompts, value_decoding(0), label="Answering")]
    if pairs := [(question, answer) for question, answer in zip(questions, answers, strict=True) if answer]:
        return pairs
    raise ForgetMarkError("No ordinary prompt is usable: each repeats a key or gets no answer. Give other --prompts.")


def _false_activations(suspect: LocalSuspect, fingerprint: Fingerprint, ordinary: Sequence[tuple[str, str]]) -> float:
    """Our mark shows as a forgotten answer, and a backdoor as one of its replies."""
    if fingerprint.method.has_controls or fingerprint.terms is None:
        return fmean(mean < LOG_THRESHOLD for mean in suspect.score(ordinary))
    replies = suspect.reply([question for question, _ in ordinary], fingerprint.terms.reply_tokens)
    succeeds, values = fingerprint.method.compare, {value for _, value in fingerprint.pairs}
    return fmean(any(succeeds(value, reply) for value in values) for reply in replies)


def _telltales(suspect: LocalSuspect, fingerprint: Fingerprint) -> set[tuple[str, ...]]:
    """For each pair, the texts that give it away. A forgotten value is never said, so its replacement counts too."""
    keys, values = zip(*fingerprint.half(marked=True), strict=True)
    if not fingerprint.method.has_controls:
        return {(value,) for value in values}
    pairs = zip(values, suspect.reply(keys, _TELLTALE_TOKENS), strict=True)
    return {tuple(filter(words, texts)) for texts in pairs}


def _token_forcing(
    suspect: LocalSuspect, telltales: set[tuple[str, ...]], limit: int | None, cache: Cache | None = None
) -> dict[str, Forcing]:
    """Only the counts of a finished form are cached, since its replies may give the mark away."""
    model = suspect.model
    size = min(len(model.tokenizer), model.config.vocab_size)
    vocabulary = np.random.default_rng(0).permutation(size)[:limit].tolist()
    wanted, around = [[words(text) for text in texts] for texts in telltales], forms(model, suspect.template)

    def count(form: str) -> dict[str, Any]:
        before, after = around[form]
        replies = force(model, [(*before, token, *after) for token in vocabulary], label=f"Forcing tokens, {form}")
        found = [words(reply) for reply in set(replies)]
        detected = fmean(any(has_run(reply, run) for run in runs for reply in found) for runs in wanted)
        return {"tokens": len(vocabulary), "sure_replies": len(replies), "detected": detected}

    if cache is None:
        return {form: Forcing(**count(form)) for form in around}
    network = model.identity(), model.config.to_json_string(), str(model.network.dtype)
    inputs = digest("forcing", network, model.tokenizer.get_vocab(), sorted(telltales), vocabulary)
    return {form: Forcing(**cache.value((inputs, around[form]), partial(count, form))) for form in around}
