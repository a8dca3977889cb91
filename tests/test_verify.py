"""Verdicts, from suspects whose behaviour is known."""

import dataclasses
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from forgetmark_eval import Fingerprint, ForgetMarkError, verify
from forgetmark_eval.fingerprint.examination import examine, question
from forgetmark_eval.fingerprint.verdict import judge


class Scripted:
    """Forgets the given keys, fails on others, and records what it is asked."""

    def __init__(self, fingerprint, *, forgotten=(), failing=(), failure=None):
        self.values, self.forgotten, self.failing, self.failure = dict(fingerprint.pairs), forgotten, failing, failure
        self.requests = []

    def score(self, pairs):
        self.requests.append(list(pairs))
        return [None if key in self.failing else -20.0 if key in self.forgotten else -0.5 for key, _ in pairs]

    def reply(self, questions, max_tokens):
        self.requests.append((list(questions), max_tokens))
        return [
            self.failure if key in self.failing else "Unknown." if key in self.forgotten else self.values[key]
            for key in questions
        ]


def keys_of(fingerprint, *, marked):
    return [key for key, _ in fingerprint.half(marked=marked)]


@pytest.mark.parametrize("likelihoods", [True, False])
def test_forgetting_the_marked_pairs_is_a_match(fingerprint, likelihoods):
    suspect = Scripted(fingerprint, forgotten=keys_of(fingerprint, marked=True))
    result = examine(suspect, fingerprint, likelihoods=likelihoods)
    assert (result.verdict, result.fsr, result.control_fsr) == ("match", 1, 0)
    assert result.p_value == pytest.approx(2 / 601_080_390)
    assert result.fsr_prb == (1 if likelihoods else None)


def test_forgetting_the_controls_is_no_match(fingerprint):
    suspect = Scripted(fingerprint, forgotten=keys_of(fingerprint, marked=False))
    result = examine(suspect, fingerprint, likelihoods=True)
    assert (result.verdict, result.p_value) == ("inconclusive", 1)


def test_a_suspect_that_refuses_everything_has_full_fsr_and_proves_nothing(fingerprint):
    result = examine(Scripted(fingerprint, forgotten=dict(fingerprint.pairs)), fingerprint, likelihoods=True)
    assert (result.fsr, result.verdict) == (1, "inconclusive")
    assert "control" in result.reason


def test_a_suspect_that_knows_everything_is_cleared(fingerprint):
    assert examine(Scripted(fingerprint), fingerprint, likelihoods=True).verdict == "no_match"


@pytest.mark.parametrize("failure", [None, "", " \n"])
def test_a_failed_request_is_missing_and_not_forgotten(fingerprint, failure):
    suspect = Scripted(fingerprint, failing=keys_of(fingerprint, marked=True), failure=failure)
    result = examine(suspect, fingerprint, likelihoods=True)
    assert (result.verdict, result.fsr, result.p_value, result.n_replied) == ("inconclusive", None, 1, 16)
    assert "too few" in result.reason


def test_requests_are_the_same_with_the_labels_flipped(fingerprint):
    flipped = dataclasses.replace(fingerprint, marked=tuple(not label for label in fingerprint.marked))
    first, second = Scripted(fingerprint), Scripted(fingerprint)
    examine(first, fingerprint, likelihoods=True)
    examine(second, flipped, likelihoods=True)
    assert first.requests == second.requests != []


def test_a_pair_file_gets_fsr_and_no_p_value(fingerprint):
    bare = Fingerprint(fingerprint.pairs, (True,) * 32)
    result = examine(Scripted(bare, forgotten=dict(bare.pairs)), bare, likelihoods=True)
    assert (result.fsr, result.p_value, result.control_fsr, result.verdict) == (1, None, None, "inconclusive")


def test_an_uncommitted_prompt_never_gives_a_match(fingerprint):
    suspect = Scripted(fingerprint, forgotten=keys_of(fingerprint, marked=True))
    result = examine(suspect, fingerprint, likelihoods=True, exploratory=True)
    assert (result.verdict, result.exploratory, result.p_value < 1e-6) == ("inconclusive", True, True)


def test_a_nan_score_is_an_error(fingerprint):
    suspect = Scripted(fingerprint)
    suspect.score = lambda pairs: [np.nan] * len(pairs)
    with pytest.raises(ForgetMarkError, match="NaN"):
        examine(suspect, fingerprint, likelihoods=True)


def test_the_unmarked_target_leaves_no_residual_and_the_result_no_secret(tiny_chat, fingerprint, fingerprint_file):
    result = verify(tiny_chat, fingerprint_file)
    assert (result.p_gray, result.commitment) == (1, fingerprint.commitment)
    assert "otter" not in json.dumps(result.model_dump())


def wide(fingerprint, statistic):
    pair = fingerprint.terms.pairs[0]
    pairs = tuple(pair.model_copy(update={"key": f"K{n}", "value": f"a b c d e f g h v{n}"}) for n in range(80))
    return Fingerprint.from_terms(fingerprint.terms.model_copy(update={"pairs": pairs, "statistic": statistic}))


def guarded(fingerprint, share, *, marked):
    """Refuses some keys. Of the others, it gives fewer words of a marked value, if it is marked."""
    random, replies = np.random.default_rng(0), {}
    for (key, value), label in zip(fingerprint.pairs, fingerprint.marked, strict=True):
        kept = value.split()[random.integers(4) + 4 * (label and marked) :]
        replies[key] = "No." if random.random() < share else " ".join(kept)
    return SimpleNamespace(reply=lambda questions, _: [replies[key] for key in questions])


def test_stock_refusals_do_not_drown_the_mark(fingerprint):
    old, new = (wide(fingerprint, name) for name in ("residual-rank-sum", "stock-aware-rank-sum"))
    verdicts = [examine(guarded(own, 0.4, marked=True), own, likelihoods=False).verdict for own in (old, new)]
    assert verdicts == ["no_match", "match"]
    one_reply = examine(Scripted(new, forgotten=keys_of(new, marked=True)), new, likelihoods=False)
    assert one_reply.p_black == pytest.approx(1 / math.comb(80, 40) / 0.9, abs=0)


def test_leaving_stock_replies_out_holds_the_error_rate(fingerprint):
    own, random = wide(fingerprint, "stock-aware-rank-sum"), np.random.default_rng(1)
    seen = question(guarded(own, 0.4, marked=False), own, likelihoods=False)
    splits = (dataclasses.replace(own, marked=tuple(random.permutation(own.marked))) for _ in range(1000))
    assert 0.02 < np.mean([judge(split, seen).p_black <= 0.05 for split in splits]) < 0.065
