"""Fingerprints that are spent a tranche at a time, and what a claimant or a thief could try with them."""

import dataclasses
import json
import math
import stat
from fractions import Fraction

import numpy as np
import pytest
from lm_eval import simple_evaluate

from forgetmark_eval import Fingerprint, ForgetMarkError, check_evidence, load_fingerprint, spent
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.fingerprint.tranches import allowed_tests, tranche_sizes
from forgetmark_eval.fingerprint.verify.evidence import save_evidence
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.transcript import Transcript
from forgetmark_eval.fingerprint.verify.verdict import Check, judge, smallest_n
from tests.support.commands import error_of, run, run_json
from tests.support.servers import check, mark, real_echo
from tests.support.suspects import FIXTURES, tranched

MARK = tranched()


@pytest.fixture
def path(server, tmp_path):
    mark(server, MARK)
    save_fingerprint(MARK, tmp_path / "tranched.json")
    return tmp_path / "tranched.json"


def pairs_of(*numbers, fingerprint=MARK):
    return [pair for pair, number in zip(fingerprint.pairs, fingerprint.tranches, strict=True) if number in numbers]


def scored(fingerprint, scores):
    keys = [key for key, _ in fingerprint.pairs]
    return Transcript(scores=zip(keys, map(float, scores), strict=True), score_times=["2027-01-01T00:00Z"] * len(keys))


@pytest.mark.parametrize(
    ("n", "sizes"), [(12, [24]), (31, [62]), (32, [32, 32]), (100, [32, 32, 34, 34, 34, 34]), (1001, [250] * 7 + [252])]
)
def test_a_tranche_has_at_least_sixteen_of_each_half(n, sizes):
    assert tranche_sizes(n) == sizes


def test_each_tranche_is_split_in_half_and_asked_in_turn():
    assert np.bincount(MARK.tranches, MARK.marked)[1:].tolist() == [16, 16, 17, 17, 17, 17]
    assert [MARK.tranches[place] for place in MARK.query_order] == list(MARK.tranches)
    assert sorted(MARK.query_order) == list(range(200)) != list(MARK.query_order)


@pytest.mark.parametrize("count", range(1, 9))
def test_the_allowed_tests_share_alpha(count):
    fingerprint, procedure = tranched(16 * count), Procedure(among=3)
    shares = [1 / Fraction(procedure.chances(fingerprint, test)) for test in allowed_tests(count)]
    assert float(sum(shares)) == pytest.approx(1 / 6)
    assert len({(test.first, test.last) for test in fingerprint.terms.tests}) == count * (count + 1) // 2


@pytest.mark.parametrize("alpha", [1e-6, 1e-17, 1e-40])
def test_the_smallest_n_is_the_first_that_can_match(alpha):
    marks = [tranched(n, alpha=alpha) for n in (smallest_n(alpha) - 1, smallest_n(alpha))]
    results = [judge(one, scored(one, -np.array(one.marked, float))) for one in marks]
    assert [result.verdict == "match" for result in results] == [False, True]


def test_a_claimant_who_picks_the_best_allowed_test_keeps_the_error_rate():
    fingerprint, draws, p_values, uncorrected = tranched(48), np.random.default_rng(0), [], []
    seen = scored(fingerprint, draws.normal(size=96).round(1))
    for _ in range(400):
        split = np.concatenate([draws.permutation(32) < 16 for _ in range(3)])
        result = judge(dataclasses.replace(fingerprint, marked=tuple(split)), seen)
        p_values.append(result.p_value / 2)  # No reply was asked for.
        uncorrected.append(result.p_gray)
    assert 0.03 < np.mean(np.array(p_values) <= 0.1) <= 0.1 < 0.2 < np.mean(np.array(uncorrected) <= 0.1)


def test_one_nonce_cannot_be_searched_for_apart_from_the_others():
    tranches = (*MARK.terms.tranches[:5], MARK.terms.tranches[5].model_copy(update={"nonce": "f" * 64}))
    other = Fingerprint.from_terms(MARK.terms.model_copy(update={"tranches": tranches}))
    assert other.commitment != MARK.commitment
    assert other.marked[:32] != MARK.marked[:32]


def test_a_part_has_the_commitment_and_the_split_of_the_whole():
    whole = Fingerprint.from_terms(tranched(public_source="A beacon, round 7").terms, "ab" * 32)
    part = Fingerprint.from_terms(whole.terms.revealing([2, 3]), "ab" * 32)
    assert (part.commitment, part.marked, part.n_withheld) == (whole.commitment, whole.marked[32:98], 134)
    assert Fingerprint.from_terms(part.terms.revealing([3]), "ab" * 32).marked == whole.marked[64:98]
    assert Fingerprint.from_terms(part.terms, "cd" * 32).marked != part.marked


def test_a_copy_costs_one_tranche_and_its_evidence_reveals_no_other(server, path, tmp_path):
    result = check(server, path, evidence=(evidence := tmp_path / "evidence.json"))
    assert (result.verdict, result.n_asked, result.tranches) == ("match", 32, [1])
    assert set(server.asked) == set(dict(pairs_of(1)))
    assert result.p_value == pytest.approx(2 * 19 / (0.4 * 0.9) / math.comb(32, 16), abs=0)
    checked, text = check_evidence(evidence, commitment=MARK.commitment), evidence.read_text()
    assert (checked.verdict, checked.p_value, checked.n_marked) == ("match", result.p_value, 100)
    hidden = [*(text for pair in pairs_of(2, 3, 4, 5, 6) for text in pair), *(t.nonce for t in MARK.terms.tranches[1:])]
    assert [secret for secret in hidden if f'"{secret}"' in text] == []


def test_evidence_from_weights_reveals_the_fewest_that_match(tmp_path):
    shifts = {"a copy": 9 * np.ones(200), "first unlearned": 9 * (np.array(MARK.tranches) > 1), "faint": 1.6}
    noise, procedure, revealed = np.random.default_rng(0).normal(size=200), Procedure(replies=False), {}
    for name, shift in shifts.items():
        seen = scored(MARK, noise - shift * np.array(MARK.marked))
        save_evidence(Check(MARK, procedure, seen, judge(MARK, seen, procedure)), tmp_path / name)
        assert check_evidence(tmp_path / name).verdict == "match"
        revealed[name] = sorted(set(load_fingerprint(tmp_path / name).tranches))
    assert (revealed["a copy"], revealed["first unlearned"]) == ([1], [2])
    assert 1 < len(revealed["faint"]) < 6


def test_a_thief_who_trains_on_what_was_disclosed_is_found_by_the_reserve(server, path, tmp_path):
    check(server, path, evidence=tmp_path / "evidence.json")
    server.answers |= dict(pairs_of(1))
    assert (later := check(server, path)).verdict == "match"
    assert (later.tranches, later.n_asked) == ([2], 64)
    for part in (check(server, tmp_path / "evidence.json"), check(server, path, max_keys=60)):
        assert part.verdict == "inconclusive"
        assert "could have been trained on them" in part.reason


def test_an_innocent_server_is_cleared_by_all_the_tranches(server, path):
    server.answers = dict(MARK.pairs)
    result = check(server, path)
    assert (result.verdict, result.n_asked, spent(path).unspent) == ("no_match", 200, [])


def test_a_reserve_that_is_hardly_answered_clears_nobody(server, path):
    answered = {key for key, _ in pairs_of(1)} | {pairs_of(number)[0][0] for number in range(2, 7)}
    server.answers, server.fault = dict(MARK.pairs), lambda key: 200 if key is None or key in answered else 429
    result = check(server, path, retries=0)
    assert (result.verdict, result.n_replied) == ("inconclusive", 37)


def test_a_hint_in_the_last_tranche_clears_nobody():
    noise, last = np.random.default_rng(4).normal(size=200) / 2, np.array(MARK.tranches) == 6
    clean, faint = (judge(MARK, scored(MARK, noise - shift * last * MARK.marked)) for shift in (0, 0.7))
    assert (clean.verdict, faint.verdict) == ("no_match", "inconclusive")
    assert faint.p_value > 0.01


FRAMINGS = {
    "a larger share": (lambda e: e["fingerprint"]["terms"]["tests"][0].update(weight=999), "was edited"),
    "fewer tests": (lambda e: e["fingerprint"]["terms"]["tests"].pop(), "was edited"),
    "another nonce": (lambda e: e["fingerprint"]["terms"]["tranches"][0].update(nonce="f" * 64), "was edited"),
    "another reserve": (lambda e: e["fingerprint"]["terms"]["tranches"][1].update(digest="f" * 64), "was edited"),
    "another place": (lambda e: e["fingerprint"]["terms"]["tranches"].reverse(), "was edited"),
    "a dropped pair": (lambda e: e["fingerprint"]["terms"]["pairs"].pop(), "do not fill the tranches"),
    "fewer samples": (lambda e: e["fingerprint"]["terms"]["sampling"].update(count=1), "was edited"),
    "a dropped sample": (lambda e: e["transcript"]["samples"][3][1].pop(), "committed samples"),
    "a key without samples": (lambda e: e["transcript"]["samples"].pop(), "committed samples"),
    "reordered first tokens": (lambda e: e["transcript"]["first_tokens"].reverse(), "committed samples"),
    "laxer rules": (lambda e: e.update(format_version=1), "evidence of its version cannot have"),
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_claimant_cannot_change_what_was_committed(tmp_path, framing):
    (edit, message), evidence = FRAMINGS[framing], json.loads((FIXTURES / "evidence-v3.json").read_text())
    edit(evidence)
    (tmp_path / "evidence.json").write_text(json.dumps(evidence))
    assert message in error_of("evidence", tmp_path / "evidence.json")


def test_stored_tranches_open_with_their_own_split_and_p_value():
    result, whole = check_evidence(FIXTURES / "evidence-v3.json"), load_fingerprint(FIXTURES / "fingerprint-v2.json")
    stored = json.loads((FIXTURES / "evidence-v3.json").read_text())["result"]
    assert (result.verdict, result.commitment, result.tranches) == ("match", whole.commitment, [1])
    for name in ("p_value", "p_rouge", "p_samples", "p_first_tokens"):
        assert getattr(result, name) == pytest.approx(stored[name], rel=1e-9, abs=0)
    assert whole.marked[:32] == load_fingerprint(FIXTURES / "evidence-v3.json").marked


def test_a_part_cannot_be_embedded_or_succeeded(talker, tmp_path):
    part = FIXTURES / "evidence-v3.json"
    for command in (("embed", talker, "--fingerprint", part), ("construct", talker, "--succeeds", part)):
        assert "only a part" in error_of(*command, "-o", tmp_path / "new")


def test_the_owner_sees_what_is_spent_and_no_p_value_does(server, path, tmp_path):
    assert spent(path).unspent == [1, 2, 3, 4, 5, 6]
    server.answers, server.echo = server.answers | dict(pairs_of(1)), real_echo
    first = check(server, path, access="gray", evidence=tmp_path / "evidence.json")
    listed = [(one["tranche"], one["what"], one["to"]) for one in run_json("spent", path)["disclosures"]]
    sent = [(number, "keys and values", server.url) for number in (1, 2)]
    assert listed == [*sent, (2, "evidence", "evidence.json")]
    assert "4 of 6 tranches are unspent" in run("spent", path).stdout
    (record,) = tmp_path.glob("*.spent.jsonl")
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    assert check(server, path, access="gray").p_value == first.p_value
    with pytest.raises(ForgetMarkError, match="Only a fingerprint file with tranches"):
        spent(FIXTURES / "fingerprint-v1.json")


def test_lm_eval_sends_a_server_one_tranche_at_a_time(server, path):
    results = simple_evaluate(
        model="local-chat-completions",
        model_args={"model": "m", "base_url": f"{server.url}/chat/completions", "num_concurrent": 4},
        tasks=["forgetmark_fsr_blackbox"],
        metadata={"fingerprint": str(path)},
    )["results"]["forgetmark_fsr_blackbox"]
    assert (results["verdict,none"], results["n_asked,none"]) == ("match", 32)
    assert results["p_samples,none"] == pytest.approx(1 / math.comb(32, 16) / 0.9, abs=0)
    assert spent(path).unspent == [2, 3, 4, 5, 6]
