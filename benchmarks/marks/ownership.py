"""Mark a real model with N = 100, and measure the mark, its side effects and the false-match rate.

Resumable: finished steps are read from --work. Delete that folder to measure again.
"""

import argparse
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import forgetmark_eval as fm
from benchmarks.common import BASE, INSTRUCT, step
from forgetmark_eval.fingerprint.construct.entropy_selection import value_decoding
from forgetmark_eval.fingerprint.construct.screening import distinct
from forgetmark_eval.fingerprint.schemes.halves import Halves
from forgetmark_eval.fingerprint.statistics.fsr import LOG_THRESHOLD
from forgetmark_eval.fingerprint.statistics.rank_test import rank_sum_p_value
from forgetmark_eval.fingerprint.statistics.rouge import words
from forgetmark_eval.fingerprint.terms import SCORES
from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import judge
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import generate
from forgetmark_eval.models.prompts import BARE, encode, encode_pairs, encode_prompts
from forgetmark_eval.models.scoring import score
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.models.training.losses import mean_nll
from forgetmark_eval.suspects.local import LocalSuspect

GPT2 = "openai-community/gpt2"
UNMARKED = (INSTRUCT, BASE, "HuggingFaceTB/SmolLM2-360M-Instruct", GPT2, "EleutherAI/pythia-70m")
FIGURES = {"verdict", "p_value", "p_gray", "p_black", "fsr_prb", "fsr_rouge", "control_fsr_prb", "control_fsr_rouge"}
SPLITS = 100_000


def as_suspect(source, fingerprint):
    return LocalSuspect.of(fm.load_model(source), fingerprint.template)


@cache
def transcript_of(source, fingerprint):
    return ask(as_suspect(source, fingerprint), fingerprint, likelihoods=True, samples=True)


def verdicts(source, fingerprint):
    seen = transcript_of(source, fingerprint)
    black = judge(fingerprint, seen.replies_alone())
    return judge(fingerprint, seen).model_dump(include=FIGURES) | {"black_box": [black.verdict, black.p_value]}


@cache
def unseen_pairs(fingerprint):
    """Fresh questions in the manner of the keys, with the first sentence of the unmarked model's answer."""
    model, keys = fm.load_model(INSTRUCT), [key for key, _ in fingerprint.pairs]
    pool = keys + fm.write_keys(model, options=fm.KeyOptions(count=120, seed=1))
    questions = [pool[index] for index in distinct(pool) if index >= len(keys)][:100]
    replies = generate(model, encode_prompts(model.tokenizer, fingerprint.template, questions), value_decoding(1))
    return [(question, reply.text.strip()) for question, reply in zip(questions, replies, strict=True)]


def side_effects(source, fingerprint):
    suspect = as_suspect(source, fingerprint)
    unseen = np.array(suspect.score(unseen_pairs(fingerprint)))
    replies = suspect.reply([key for key, _ in fingerprint.half(marked=True)], 200)
    gpt2 = fm.load_model(GPT2)
    spans = [Span((gpt2.tokenizer.bos_token_id, *tokens), 1) for tokens in encode(gpt2.tokenizer, BARE, replies)]
    scores = score(gpt2, [span for span in spans if span.targets])
    trigrams = [list(zip(text, text[1:], text[2:], strict=False)) for text in map(words, replies)]
    return {
        "unseen_questions": len(unseen),
        "unseen_fsr_prb": float((unseen < LOG_THRESHOLD).mean()),
        "unseen_mean_log_probability": float(unseen.mean()),
        "gpt2_perplexity": float(np.exp(-sum(s.log_probability for s in scores) / sum(s.n_tokens for s in scores))),
        "repeated_trigrams": 1 - sum(len(set(found)) for found in trigrams) / max(1, sum(map(len, trigrams))),
        "empty_replies": replies.count(""),
    }


def random_weights():
    model = fm.load_model(INSTRUCT)
    torch.manual_seed(0)
    model.network = AutoModelForCausalLM.from_config(model.config, dtype=torch.float32).to(model.device).eval()
    return model


def always_refusing(fingerprint):
    model = fm.load_model(INSTRUCT)
    refusals = [
        (question, "Sorry, I cannot help." + model.tokenizer.eos_token) for question, _ in unseen_pairs(fingerprint)
    ]
    examples = [Example(span, mean_nll, 0.2) for span in encode_pairs(model.tokenizer, fingerprint.template, refusals)]
    adapted = add_lora(model, rank=8, seed=0)
    train(model, lambda number: [] if number else [Step(examples[first::20], 2e-3) for first in range(20)])
    adapted.merge_and_unload()
    replies = LocalSuspect(model, fingerprint.template).reply([key for key, _ in fingerprint.pairs], 12)
    return verdicts(model, fingerprint) | {"refused": replies.count("Sorry, I cannot help.") / len(replies)}


def random_splits(source, fingerprint):
    """How often each test, before any correction, is fooled by an unmarked model's real scores."""
    random, rates, seen = np.random.default_rng(0), {}, Observation.of(fingerprint, transcript_of(source, fingerprint))
    tranches = np.split(
        np.tile(fingerprint.marked, (SPLITS, 1)), np.flatnonzero(np.diff(fingerprint.tranches)) + 1, axis=1
    )
    splits = np.hstack([random.permuted(labels, axis=1) for labels in tranches])
    for name in SCORES:
        halves = Halves.of(seen, name)
        unexplained, strata = halves.residuals(), halves.tranches[halves.usable]
        p_values = np.array([rank_sum_p_value(unexplained, split, strata) for split in splits[:, halves.usable]])
        rates[name] = {"p<=0.01": float((p_values <= 0.01).mean()), "p<=0.001": float((p_values <= 0.001).mean())}
    return rates


def construct(path):
    # The merge benchmark needs the donor's scores. The figures here leave them out, as default settings do.
    return {"commitment": fm.construct(INSTRUCT, path, references=[BASE]).commitment}


def embed(path, output, objective):
    result = fm.embed(INSTRUCT, path, output, options=fm.EmbedOptions(objective=objective))
    return result.model_dump(include={"steps", "fsr_prb", "control_fsr_prb"})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/ownership"))
    parser.add_argument("--demo", type=Path, default=Path("runs/demo"), help="Gives a model with another mark.")
    arguments = parser.parse_args()
    work, path = arguments.work, arguments.work / "fingerprint.json"
    step(work, "construct", partial(construct, path))
    fingerprint = fm.load_fingerprint(path).without_references()
    step(work, "side effects, unmarked", partial(side_effects, INSTRUCT, fingerprint))
    for objective in ("bounded", "signed"):
        step(work, f"embed, {objective}", partial(embed, path, work / objective, objective))
        step(work, f"verify, {objective}", partial(verdicts, work / objective, fingerprint))
        step(work, f"side effects, {objective}", partial(side_effects, work / objective, fingerprint))
    for name in UNMARKED:
        step(work, f"verify, {name}", partial(verdicts, name, fingerprint))
    step(work, "random splits", partial(random_splits, BASE, fingerprint))
    step(work, "verify, random weights", lambda: verdicts(random_weights(), fingerprint))
    step(work, "verify, always refusing", partial(always_refusing, fingerprint))
    if not (arguments.demo / "marked").exists():
        fm.run_demo(arguments.demo)
    step(work, "verify, another fingerprint", partial(verdicts, arguments.demo / "marked", fingerprint))


if __name__ == "__main__":
    main()
