"""The black-box tests on samples and on first tokens."""

import dataclasses
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lm_eval.models.openai_completions import LocalChatCompletion

from forgetmark_eval import check_evidence, load_model
from forgetmark_eval.fingerprint.construct.run import SAMPLING
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.fingerprint.statistics.openings import first_token_log_odds, sampled_overlap
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.transcript import ask
from forgetmark_eval.fingerprint.verify.verdict import corrected_p_value, judge
from forgetmark_eval.merge_recipes.changes.guards import Refusing
from forgetmark_eval.models.prompts import encode_prompts
from forgetmark_eval.suspects.harness import harness_suspect
from forgetmark_eval.suspects.local import LocalSuspect
from tests.support.dialects import Scripted, mistral, serving_as
from tests.support.servers import chat_listing, check, mark
from tests.support.suspects import tranched
from tests.support.talker import keys

MARK = tranched(16)
FIRST = MARK.pairs[MARK.query_order[0]][0]
LEAST = 1 / math.comb(32, 16) / 0.9


@pytest.fixture
def path(server, tmp_path):
    mark(server, MARK)
    save_fingerprint(MARK, tmp_path / "sampled.json")
    return tmp_path / "sampled.json"


def is_sample(request):
    return request.get("temperature") == 1 and request["max_tokens"] == SAMPLING.tokens


def draws(server):
    return Counter(key for key, request in server.requests if key and is_sample(request))


def leaning(fingerprint, shift, seed):
    """Its greedy replies are the values. Only its chance of starting one is lower, by `shift`, for a marked key."""
    random, values = np.random.default_rng(seed), dict(fingerprint.pairs)
    odds = np.exp(random.normal(1.5, 0.5, len(values)) - shift * np.array(fingerprint.marked))
    chance = dict(zip(values, odds / (1 + odds), strict=True))
    return SimpleNamespace(
        reply=lambda asked, _: [values[key] for key in asked],
        sample=lambda asked, sampling: [
            tuple(values[key] if one < chance[key] else "No." for one in random.random(sampling.count)) for key in asked
        ],
        first_tokens=lambda asked, _: [((" It", math.log(chance[key])),) for key in asked],
    )


def test_the_scores_follow_their_definitions():
    value = "One two three four five six seven eight nine."
    assert sampled_overlap(value, ["One two three four", "nine", "", "One, three two"]) == pytest.approx(5 / 24)
    listed = [(" One", math.log(0.5)), ("On", math.log(0.3)), ("Two", math.log(0.1)), (" ", math.log(0.1))]
    assert first_token_log_odds(value, listed) == pytest.approx(math.log(4))
    assert first_token_log_odds(value, listed[2:]) == pytest.approx(-first_token_log_odds(value, [("One", 1e100)]))


def test_a_mark_that_no_greedy_reply_shows_is_found():
    fingerprint = tranched(48)
    seen = ask(leaning(fingerprint, 1.5, 0), fingerprint, likelihoods=False)
    without_first_tokens = judge(fingerprint, seen.model_copy(update={"first_tokens": ()}))
    assert (judge(fingerprint, seen).verdict, without_first_tokens.verdict) == ("match", "match")
    assert without_first_tokens.p_rouge == 1


def test_each_test_holds_its_error_rate_on_random_splits():
    seen, random = ask(leaning(MARK, 0, 1), MARK, likelihoods=False), np.random.default_rng(2)
    results = [
        judge(dataclasses.replace(MARK, marked=tuple(random.permutation(MARK.marked))), seen) for _ in range(600)
    ]
    for name in ("p_samples", "p_first_tokens"):
        assert 0.07 < np.mean([getattr(result, name) <= 0.1 for result in results]) < 0.13
    assert 0.03 < np.mean([result.p_black <= 0.1 for result in results]) <= 0.1


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
@pytest.mark.parametrize(("most_choices", "requests"), [(128, 1), (1, 16), (8, 16)])
def test_a_server_gives_every_sample_with_or_without_n(server, path, endpoint, most_choices, requests):
    server.most_choices = most_choices
    result = check(server, path, endpoint=endpoint)
    assert result.p_samples == result.p_first_tokens == pytest.approx(LEAST, abs=0)
    assert draws(server) == dict.fromkeys(dict(MARK.pairs), requests)
    assert not [text for text in server.texts if "It is the" in text]


LISTINGS = {
    "as completions": (lambda token, _: {"tokens": [token], "top_logprobs": [{token: -0.1}]}, True),
    "five at most": (lambda token, count: chat_listing(token, count) if count <= 5 else None, True),
    "none": (lambda *_: None, False),
    "empty": (lambda *_: {"content": [{"top_logprobs": []}]}, False),
    "zeros": (lambda token, _: {"top_logprobs": [{token: 0.0, "a": 0.0}]}, False),
    "huge": (lambda token, _: {"top_logprobs": [{token: 1e300}]}, False),
    "not a number": (lambda token, _: {"top_logprobs": [{token: math.nan}]}, False),
}


@pytest.mark.parametrize("kind", LISTINGS)
def test_first_tokens_are_used_only_if_real(server, path, tmp_path, kind):
    server.listing, real = LISTINGS[kind]
    result = check(server, path, evidence=tmp_path / "evidence.json")
    assert result.p_first_tokens == (pytest.approx(LEAST, abs=0) if real else None)
    assert result.verdict == check_evidence(tmp_path / "evidence.json").verdict == "match"


@pytest.mark.parametrize(("reasons", "sampled"), [("never", True), ("always", False)])
def test_a_server_that_refuses_the_fields_is_asked_without_them(server, path, reasons, sampled):
    with serving_as(mistral, Scripted(server.answers, reasons=reasons)) as strict:
        result = check(strict, path)
    assert (result.verdict, result.p_first_tokens, result.p_samples is not None) == ("match", None, sampled)


def test_an_answered_key_is_never_drawn_again(server, path):
    server.most_choices, server.fault = 1, lambda key: 500 if key == FIRST and draws(server)[key] == 5 else 200
    first = check(server, path, retries=0, concurrency=1)
    assert first.p_samples == pytest.approx(16 / 32 * 4 * LEAST, abs=0)
    for _ in range(2):
        assert check(server, path).p_samples == pytest.approx(LEAST, abs=0)
    assert draws(server) == dict.fromkeys(dict(MARK.pairs), 16) | {FIRST: 17}


@pytest.mark.parametrize("before", ["innocent", "refusing"])
def test_kept_samples_decide_nothing_about_a_replaced_model(server, path, before):
    server.answers = dict(MARK.pairs) if before == "innocent" else dict.fromkeys(dict(MARK.pairs), "No.")
    assert check(server, path).verdict == ("no_match" if before == "innocent" else "inconclusive")
    mark(server, MARK)
    assert check(server, path).verdict == "match"


def test_one_failed_probe_draws_no_key_again(server, path):
    check(server, path)
    server.fault = lambda key: 503 if key is None and server.requests[-1][1].get("n") and next(failures, 0) else 200
    failures = iter([1])
    check(server, path, retries=0)
    assert set(draws(server).values()) == {1}


def test_no_journal_that_came_with_a_file_is_read(server, path, tmp_path):
    check(server, path, evidence=tmp_path / "evidence.json")
    for file in (path, tmp_path / "evidence.json"):
        check(server, file)
    assert [entry for entry in tmp_path.iterdir() if entry.is_dir()] == []


def test_blanking_samples_frames_nobody():
    seen, marked = ask(leaning(MARK, 0, 3), MARK, likelihoods=False), dict(MARK.half(marked=True))
    keep = lambda key, sample: (sample == "No.") == (key in marked)  # noqa: E731
    samples = [(key, tuple(sample * keep(key, sample) for sample in drawn)) for key, drawn in seen.samples]
    blanked = seen.model_copy(update={"samples": samples})
    assert judge(MARK, blanked).verdict == "match"
    assert corrected_p_value(MARK, blanked, Procedure(), worst_case=True) > 0.01


def test_lm_eval_draws_with_a_seed_for_each_sample_and_survives_a_filtered_key(server):
    mark(server, MARK)
    server.fault, asked = lambda key: 400 if key == MARK.pairs[0][0] else 200, [key for key, _ in MARK.pairs[:2]]
    lm = LocalChatCompletion(base_url=f"{server.url}/chat/completions", model="m", max_retries=1)
    with harness_suspect(lm, None, system=None, token_counts={}) as suspect:
        assert suspect.sample(asked, SAMPLING) == [None, (server.answers[asked[1]],) * 16]
    assert len({request["seed"] for key, request in server.requests if key == asked[1]}) == 16


def test_requests_are_the_same_with_the_labels_flipped(server):
    server.answers, sent = dict(MARK.pairs), []
    for fingerprint in (MARK, dataclasses.replace(MARK, marked=tuple(not label for label in MARK.marked))):
        server.requests = []
        check(server, fingerprint, concurrency=1)
        sent.append(server.requests)
    assert sent[0] == sent[1] != []


def test_local_samples_and_first_tokens_are_those_of_the_network(tiny_chat):
    suspect, asked = LocalSuspect.of(model := load_model(tiny_chat), None), keys(3)
    (prompt,) = encode_prompts(model.tokenizer, suspect.template, asked[2:])
    scores, ids = model.network(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).topk(21)
    tokens, listed = zip(*suspect.first_tokens(asked, SAMPLING)[2], strict=True)
    assert list(tokens) == [model.decode([token]) for token in ids[:20].tolist()]
    assert listed == pytest.approx(scores[:20].tolist(), abs=1e-4)
    banning = dataclasses.replace(suspect, suppressed=1)
    assert [token for token, _ in banning.first_tokens(asked, SAMPLING)[2]][:19] == list(tokens[1:])
    samples = suspect.sample(asked, SAMPLING)
    assert len(set(samples[2])) == 16
    assert suspect.sample(asked[2:], SAMPLING) == samples[2:]
    guarded = Refusing(suspect, lambda questions: [question != asked[2] for question in questions])
    assert [len(set(drawn)) for drawn in guarded.sample(asked, SAMPLING)] == [1, 1, 16]
