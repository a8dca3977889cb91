"""`verify URL` against a local fake with every fault."""

import dataclasses
import json
import os
import random
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from forgetmark_eval import ApiOptions, Fingerprint, ForgetMarkError, attribute, verify_api
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.fingerprint.schemes.baselines import CHAIN_HASH
from forgetmark_eval.fingerprint.verify import looks
from forgetmark_eval.fingerprint.verify.procedure import Procedure
from forgetmark_eval.fingerprint.verify.verdict import judge
from forgetmark_eval.suspects.credentials import token_for
from tests.support.commands import error_of, run, run_json
from tests.support.servers import MARK, TOKEN, check, mark, real_echo
from tests.support.suspects import replying, terms


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_a_marked_server_matches_at_the_first_look(server, command, endpoint):
    server.dress = lambda reply: f"<think>It is v1, or not.</think>{reply}"
    result = run_json(*command, "--endpoint", endpoint)
    assert (result["verdict"], result["fsr"], result["control_fsr"], result["n_asked"]) == ("match", 1, 0, 60)
    assert (len(server.asked), result["p_value"]) == (60, pytest.approx(6 * result["p_black"], abs=0))


def test_a_server_that_carries_two_marks_names_both(server, command, tmp_path):
    answers = server.answers
    for name in ("second", "absent"):
        pairs = tuple(pair.model_copy(update={"key": f"{name} {pair.key.lower()}"}) for pair in MARK.terms.pairs)
        save_fingerprint(
            other := Fingerprint.from_terms(terms(pairs=pairs, statistic=MARK.terms.statistic)),
            tmp_path / f"{name}.json",
        )
        mark(server, other)
        answers |= server.answers if name == "second" else dict(other.pairs)
    server.answers = answers
    several = (*command, "--fingerprint", tmp_path, "--max-keys", 60, "--retries", 0)
    server.fault = lambda key: 500 if key and "second" in key else 200
    assert run_json(*several)["matches"] == ["mark"]
    server.fault, server.asked = lambda _: 200, []
    result = run_json(*several)
    assert result["matches"] == ["mark", "second"]
    # The failed keys are asked, and a sample of each of the other two fingerprints is confirmed.
    assert len(server.asked) == 60 + 2 * 20
    assert list(tmp_path.glob("*.partial")) == []
    assert result["p_value"] == pytest.approx(18 * result["p_black"], abs=0)


def test_no_key_is_sent_without_consent(server, command):
    result = run(*command[:-1])
    assert result.exit_code == 1
    assert "operator will see" in result.stderr
    assert server.asked == []


def test_a_budget_ends_at_a_committed_look(server):
    server.answers = dict(MARK.pairs)
    result = check(server, max_keys=150)
    assert (result.verdict, result.n_asked, len(server.asked)) == ("no_match", 109, 109)
    with pytest.raises(ForgetMarkError, match="after 60 keys"):
        check(server, max_keys=59)


@pytest.mark.parametrize("marked", [True, False])
def test_failed_requests_are_missing_data(server, marked):
    server.answers = server.answers if marked else dict(MARK.pairs)
    failing = {
        key: random.Random(key).choice([429, 500, 400])
        for key, _ in MARK.pairs
        if random.Random(key * 2).random() < 0.3
    }
    server.fault = lambda key: failing.get(key, 200)
    result = check(server, retries=1)
    assert (result.verdict, result.control_fsr) == ("match" if marked else "no_match", 0)
    assert result.n_replied == len(set(server.asked) - set(failing))


def test_a_retry_recovers_and_a_time_out_is_missing(server):
    slow = MARK.pairs[MARK.query_order[0]][0]
    server.fault = lambda key: time.sleep(5) if key == slow else 429 if server.asked.count(key) == 1 else 200
    assert check(server, retries=1, timeout=1).n_replied == 59


@pytest.mark.parametrize("reply", [None, "", "I cannot help.", "It is.", "<think>It is"])
def test_nothing_or_one_fixed_reply_neither_matches_nor_clears(server, reply):
    server.dress = lambda _: reply
    assert check(server).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("echo", "scored"),
    [
        (real_echo, 60),
        (lambda tokens, _: real_echo(tokens, -1e308), 0),
        (lambda tokens, _: real_echo(tokens, -(10**400)), 0),
        (lambda tokens, _: {"tokens": tokens, "token_logprobs": [0.0] * len(tokens)}, 0),
        (lambda tokens, value: {"tokens": tokens[-1:], "token_logprobs": [value]}, 0),
        (lambda _, value: {"content": [{"token": "!", "logprob": value}]}, 0),
    ],
)
def test_likelihoods_are_used_only_if_real(server, echo, scored):
    server.echo = echo
    result = check(server, access="gray")
    assert (result.n_scored, result.fsr_prb, result.control_fsr_prb) == ((60, 1, 0) if scored else (0, None, None))


def test_a_wrong_url_token_or_model_is_one_line(server, command, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"http://user:{TOKEN}@127.0.0.1:{unused.getsockname()[1]}/v1"
        errors = {"does not answer": error_of("verify", closed, *command[2:], "--retries", 0)}
    errors["not a server's base URL"] = error_of("verify", "ftp://127.0.0.1", *command[2:])
    errors["the model name 'other'"] = error_of(*command, "--api-model", "other")
    errors["not set"] = error_of(*command, "--api-key-env", TOKEN)
    monkeypatch.setenv("FORGETMARK_API_KEY", TOKEN + "x")
    errors["refuses the token"] = error_of(*command)
    assert [message for message, line in errors.items() if message not in line or TOKEN in line] == server.asked == []


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.openai.com/v1", TOKEN),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com@suspect.invalid/v1", ""),
        ("http://localhost:8080/v1", ""),
        ("http://[::1]/v1", ""),
    ],
)
def test_the_openai_token_is_chosen_for_openai_alone(monkeypatch, url, sent):
    monkeypatch.setenv("OPENAI_API_KEY", TOKEN)
    monkeypatch.delenv("FORGETMARK_API_KEY", raising=False)
    assert token_for(url) == sent


def test_a_server_on_this_machine_gets_the_openai_token_only_if_asked(server, command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", TOKEN)
    monkeypatch.delenv("FORGETMARK_API_KEY")
    assert "refuses the token" in error_of(*command)
    assert TOKEN not in str(server.headers)
    assert run_json(*command, "--api-key-env", "OPENAI_API_KEY")["verdict"] == "match"


@pytest.mark.parametrize("character", ["\u200b", "\ufeff", "\n", "\xa0"])
def test_a_token_with_an_invisible_character_is_named_as_the_cause(command, monkeypatch, character):
    monkeypatch.setenv("FORGETMARK_API_KEY", TOKEN[:5] + character + TOKEN[5:])
    message = error_of(*command)
    assert f"FORGETMARK_API_KEY has an invisible or non-ASCII character (U+{ord(character):04X})" in message
    assert TOKEN[5:] not in message


def test_no_value_is_sent_unless_asked_for(server, command, tmp_path):
    server.echo, options = real_echo, ApiOptions(api_model="m")
    run_json(*command)
    verify_api(server.url, MARK, options)
    attribute(server.url, tmp_path, api=options)
    assert len(server.asked) == 3 * 60
    assert not [text for text in server.texts if "It is v" in text]
    assert run_json(*command, "--access", "gray")["n_scored"] == 60


def test_a_check_of_a_server_and_of_its_evidence_do_not_import_torch(command, tmp_path):
    code = "from forgetmark_eval.cli import main; main(standalone_mode=False)"
    code += "; import sys; assert 'torch' not in sys.modules"
    for words in ((*command, "--evidence", tmp_path / "evidence.json"), ("evidence", tmp_path / "evidence.json")):
        done = subprocess.run(
            [sys.executable, "-c", code, *words, "--json"], capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["verdict"] == "match"


def test_ctrl_c_stops_at_once_and_sends_no_more_keys(server, command):
    released = threading.Event()
    server.fault = lambda key: 200 if key is None else 500 if released.wait(60) else 200
    program = [Path(sys.executable).with_name("forgetmark"), *map(str, command)]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True) as process:
        try:
            while len(server.asked) < 16 and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(signal.SIGINT)
            # The server is still holding every request.
            _, errors = process.communicate(timeout=30)
        finally:
            released.set()
    assert errors.endswith("Aborted!\n")
    assert len(server.asked) == 16


def test_an_interrupted_call_retries_nothing_behind_the_callers_back(server):
    interrupted = threading.Event()

    def fault(key):
        if key and len(server.asked) == 1:
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(30)
        return 500 if key else 200

    server.fault = fault
    with pytest.raises(KeyboardInterrupt):
        check(server, concurrency=1)
    interrupted.set()
    time.sleep(1)
    assert len(server.asked) == 1


def test_headers_meant_for_openai_are_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: secret\nAuthorization: Bearer other")
    assert (check(server).verdict, server.headers["X-Gateway-Key"]) == ("match", None)


def test_an_outage_spends_no_more_keys_and_loses_no_answers(server, command):
    server.answers, server.fault = dict(MARK.pairs), lambda _: 402 if len(server.asked) > 60 else 200
    command = (*command, "--concurrency", 1)
    assert run_json(*command)["verdict"] == "inconclusive"
    assert len(server.asked) == 109
    server.fault = lambda _: 200
    assert run_json(*command)["verdict"] == "no_match"
    assert len(server.asked) == 109 + 140


@pytest.mark.parametrize("marked", [True, False])
def test_resuming_asks_only_the_missing_keys(server, command, tmp_path, marked):
    answered = {MARK.pairs[place][0] for place in MARK.query_order[:60:3]}
    server.answers = server.answers if marked else dict(MARK.pairs)
    server.fault = lambda key: 200 if key is None or key in answered else 429
    command = (*command, "--retries", 0, "--max-keys", 60)
    first = run_json(*command)
    assert first["verdict"] == "inconclusive"
    assert "40 requests failed: run the check again" in first["reason"]
    missing, server.asked, server.fault = set(server.asked) - answered, [], lambda _: 200
    second = run_json(*command)
    assert second["verdict"] == ("match" if marked else "no_match")
    assert second["n_replied"] == 60
    assert sorted(server.asked) == sorted(missing)
    assert list(tmp_path.glob("*.partial")) == []


@pytest.mark.parametrize("marked_now", [True, False])
@pytest.mark.parametrize("access", ["black", "gray"])
def test_old_answers_decide_nothing_about_a_replaced_model(server, command, marked_now, access):
    marked, unmarked, failing = server.answers, dict(MARK.pairs), MARK.pairs[MARK.query_order[0]][0]
    command, server.echo = (*command, "--retries", 0, "--access", access), real_echo
    server.answers, server.fault = unmarked if marked_now else marked, lambda key: 500 if key == failing else 200
    assert run_json(*command)["verdict"] == ("no_match" if marked_now else "match")
    server.answers = marked if marked_now else unmarked
    for _ in range(2):
        assert run_json(*command)["verdict"] == ("match" if marked_now else "no_match")


def test_old_answers_that_cannot_be_confirmed_decide_nothing_and_are_kept(server, command):
    failing = MARK.pairs[MARK.query_order[0]][0]
    command, server.fault = (*command, "--retries", 0), lambda key: 500 if key == failing else 200
    assert run_json(*command)["verdict"] == "match"
    server.fault = lambda key: 429 if key else 200
    assert run_json(*command)["verdict"] == "inconclusive"
    server.fault, server.asked = lambda _: 200, []
    assert run_json(*command)["verdict"] == "match"
    assert len(server.asked) == 1 + 20


@pytest.mark.parametrize("place", ["pipe", "read-only folder"])
def test_a_fingerprint_with_no_room_beside_it_still_resumes(server, command, tmp_path, monkeypatch, place):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    failing = MARK.pairs[MARK.query_order[0]][0]
    server.fault = lambda key: 500 if key == failing else 200

    def verify():
        if place == "pipe":
            with subprocess.Popen(["cat", tmp_path / "mark.json"], stdout=subprocess.PIPE) as cat:
                return run_json(*command[:3], f"/dev/fd/{cat.stdout.fileno()}", *command[4:], "--retries", 0)
        with monkeypatch.context() as patch:  # Permissions do not bind root.
            patch.setattr(os, "access", lambda *_, **__: False)
            return run_json(*command, "--retries", 0)

    assert verify()["n_replied"] == 59
    (journal,) = tmp_path.glob("state/*/*.partial")
    assert {stat.S_IMODE(answer.stat().st_mode) for answer in journal.iterdir()} == {0o600}
    assert stat.S_IMODE(journal.stat().st_mode) == 0o700
    server.fault, server.asked = lambda _: 200, []
    assert verify()["n_replied"] == 60
    assert len(server.asked) == 1 + 20
    assert not journal.exists()


def test_a_baseline_is_asked_for_replies_alone(server):
    keys = [key for key, _ in MARK.pairs[:10]]
    replies = CHAIN_HASH.replies(keys, MARK.terms.nonce)
    pairs = [MARK.terms.pairs[n].model_copy(update={"value": reply}) for n, reply in enumerate(replies)]
    server.answers = dict(zip(keys, replies, strict=True))
    server.echo = lambda tokens, value: {"tokens": tokens, "token_logprobs": [value] * len(tokens)}
    result = check(server, Fingerprint.from_terms(terms(scheme="chain-hash", pairs=tuple(pairs))), access="gray")
    assert (result.verdict, result.fsr, sorted(server.asked)) == ("match", 1, keys)


@pytest.mark.parametrize("still_marked", [True, False])
def test_a_killed_check_resumes_and_matches_only_on_confirmed_answers(
    server, command, tmp_path, monkeypatch, still_marked
):
    with monkeypatch.context() as patch:
        patch.setattr(looks, "corrected_p_value", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run(*command).exit_code == 1
    (journal,) = tmp_path.glob("*.partial")
    assert {stat.S_IMODE(answer.stat().st_mode) for answer in journal.iterdir()} == {0o600}
    assert stat.S_IMODE(journal.stat().st_mode) == 0o700
    server.answers = server.answers if still_marked else dict(MARK.pairs)
    assert run_json(*command)["verdict"] == ("match" if still_marked else "no_match")
    assert not journal.exists()


def test_requests_are_the_same_with_the_labels_flipped(server):
    server.answers = dict(MARK.pairs)
    for fingerprint in (MARK, dataclasses.replace(MARK, marked=tuple(not label for label in MARK.marked))):
        check(server, fingerprint, max_keys=60, concurrency=1)
    assert server.asked[:60] == server.asked[60:] != [key for key, _ in MARK.pairs[:60]]


def test_stopping_early_keeps_the_error_rate():
    numbers, loose = (
        np.random.default_rng(0),
        MARK.terms.model_copy(update={"pairs": MARK.terms.pairs[:90], "alpha": 0.3}),
    )
    marks = [Fingerprint.from_terms(loose.model_copy(update={"nonce": f"{n:064}"})) for n in range(80)]
    noise = replying(lambda _: str(numbers.choice(["It", "It is", "No"])))
    procedure = Procedure(likelihoods=False, in_looks=True)
    results = [judge(one, looks.ask_in_looks(noise, one, procedure), procedure) for one in marks]
    assert 0 < sum(result.verdict == "match" for result in results) <= 0.15 * len(marks)


def test_a_server_writes_keys(server, tmp_path):
    words = iter(range(0, 10_000, 11))
    server.dress = lambda _: '1. "' + " ".join(f"w{first + n}" for first in [next(words)] for n in range(11)) + '?"'
    run_json("keys", "--assistant", server.url, "--api-model", "m", "--count", 5, "-o", tmp_path / "keys.jsonl")
    keys = [json.loads(line)["question"] for line in (tmp_path / "keys.jsonl").read_text().splitlines()]
    assert [(key[0], key[-1]) for key in set(keys)] == [("w", "?")] * 5
