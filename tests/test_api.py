"""`verify URL` against a local fake with every fault, and the evidence that a third party checks."""

import dataclasses
import json
import random
import socket
import stat
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from commands import error_of, run, run_json

from forgetmark_eval import ApiOptions, Fingerprint, ForgetMarkError, check_evidence, load_fingerprint, verify_api
from forgetmark_eval.fingerprint import examination
from forgetmark_eval.fingerprint.baselines import BASELINES
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.models.api import _token

FIXTURES = Path(__file__).parent / "fixtures"
TOKEN, VALUE = "sk-secret-token", "ab" * 32


def terms(**changes):
    stored = load_fingerprint(FIXTURES / "fingerprint-v1.json").terms
    alike = {"log_probabilities": (-1.0,), "rouge": (1.0,)}
    pairs = [
        stored.pairs[0].model_copy(update={"key": f"Who is {n}?", "value": f"It is v{n}."} | alike) for n in range(200)
    ]
    return stored.model_copy(update={"pairs": tuple(pairs)} | changes)


MARK = Fingerprint.from_terms(terms())


class Fake(BaseHTTPRequestHandler):
    def do_POST(self):
        request, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        text = request["messages"][0]["content"] if "messages" in request else request["prompt"]
        key = next((key for key in server.answers if key in text), None)
        server.asked += [key] * bool(key)
        server.headers = self.headers
        status = 401 if self.headers["Authorization"] != f"Bearer {TOKEN}" else server.fault(key)
        status = 404 if request["model"] != "m" or not self.path.startswith("/v1/") else status
        reply = server.dress(server.answers.get(key, "Hello"))
        choice = {"message": {"content": reply}, "text": f"{reply}<|im_end|>It is"}
        if request.get("echo"):
            value = -9.0 if server.answers.get(key) == "Nobody knows." else -1.0
            choice["logprobs"] = server.echo([*text, "!"], value)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        body = {"choices": [choice]} if status == 200 else {"error": f"{text} {self.headers['Authorization']}"}
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Threaded(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A client that timed out has hung up."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("FORGETMARK_API_KEY", TOKEN)
    with Threaded(("127.0.0.1", 0), Fake) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}/v1", []
        server.fault, server.dress, server.echo = lambda _: 200, lambda reply: reply, lambda *_: None
        mark(server, MARK)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def command(server, tmp_path):
    save_fingerprint(MARK, tmp_path / "mark.json")
    return "verify", server.url, "--fingerprint", tmp_path / "mark.json", "--api-model", "m", "--yes"


def mark(server, fingerprint):
    server.answers = dict(fingerprint.pairs) | {key: "Nobody knows." for key, _ in fingerprint.half(marked=True)}


def check(server, fingerprint=MARK, evidence=None, max_keys=None, **options):
    options = ApiOptions(api_model="m", **options)
    return verify_api(server.url, fingerprint, options, evidence=evidence, max_keys=max_keys)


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
        save_fingerprint(other := Fingerprint.from_terms(terms(pairs=pairs)), tmp_path / f"{name}.json")
        mark(server, other)
        answers |= server.answers if name == "second" else dict(other.pairs)
    server.answers = answers
    several = (*command, "--fingerprint", tmp_path, "--max-keys", 60, "--retries", 0)
    server.fault = lambda key: 500 if key and "second" in key else 200
    assert run_json(*several)["matches"] == ["mark"]
    server.fault, server.asked = lambda _: 200, []
    result = run_json(*several)
    # The earlier match is confirmed afresh, and the fingerprint that was cleared is not asked again.
    assert (result["matches"], len(server.asked), list(tmp_path.glob("*.partial"))) == (["mark", "second"], 120, [])
    assert result["p_value"] == pytest.approx(18 * result["p_black"], abs=0)


def test_no_key_is_sent_without_consent(server, command):
    result = run(*command[:-1])
    assert (result.exit_code, "operator will see" in result.stderr, server.asked) == (1, True, [])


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
def test_nothing_or_one_fixed_reply_never_matches(server, reply):
    server.dress = lambda _: reply
    assert check(server).verdict == ("no_match" if reply == "It is." else "inconclusive")


@pytest.mark.parametrize(
    ("echo", "scored"),
    [
        (lambda tokens, value: {"tokens": tokens, "token_logprobs": [None] + [value] * (len(tokens) - 2) + [-99]}, 60),
        (lambda tokens, _: {"tokens": tokens, "token_logprobs": [0.0] * len(tokens)}, 0),
        (lambda tokens, value: {"tokens": tokens[-1:], "token_logprobs": [value]}, 0),
        (lambda _, value: {"content": [{"token": "!", "logprob": value}]}, 0),
    ],
)
def test_likelihoods_are_used_only_if_real(server, echo, scored):
    server.echo = echo
    result = check(server)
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


def test_a_stranger_is_not_sent_the_openai_token(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", TOKEN)
    monkeypatch.delenv("FORGETMARK_API_KEY", raising=False)
    assert [_token(f"http://{host}/v1", ApiOptions()) for host in ("localhost", "suspect.invalid")] == [TOKEN, "none"]


def test_headers_meant_for_openai_are_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: secret\nAuthorization: Bearer other")
    assert (check(server).verdict, server.headers["X-Gateway-Key"]) == ("match", None)


def test_an_outage_spends_no_more_keys_and_loses_no_answers(server, command):
    server.answers, server.fault = dict(MARK.pairs), lambda _: 402 if len(server.asked) > 60 else 200
    command = (*command, "--concurrency", 1)
    assert (run_json(*command)["verdict"], len(server.asked)) == ("inconclusive", 109)
    server.fault = lambda _: 200
    assert (run_json(*command)["verdict"], len(server.asked)) == ("no_match", 109 + 140)


def test_a_baseline_is_asked_for_replies_alone(server):
    keys = [key for key, _ in MARK.pairs[:10]]
    replies = BASELINES["chain-hash"].replies(keys, MARK.terms.nonce)
    pairs = [MARK.terms.pairs[n].model_copy(update={"value": reply}) for n, reply in enumerate(replies)]
    server.answers = dict(zip(keys, replies, strict=True))
    server.echo = lambda tokens, value: {"tokens": tokens, "token_logprobs": [value] * len(tokens)}
    result = check(server, Fingerprint.from_terms(terms(scheme="chain-hash", pairs=tuple(pairs))))
    assert (result.verdict, result.fsr, sorted(server.asked)) == ("match", 1, keys)


@pytest.mark.parametrize("still_marked", [True, False])
def test_a_killed_check_resumes_and_matches_only_on_fresh_answers(server, command, tmp_path, monkeypatch, still_marked):
    with monkeypatch.context() as patch:
        patch.setattr(examination, "judge", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run(*command).exit_code == 1
    (journal,) = tmp_path.glob("*.partial")
    journal.write_bytes(journal.read_bytes()[:-3])
    assert stat.S_IMODE(journal.stat().st_mode) == 0o600
    server.answers = server.answers if still_marked else dict(MARK.pairs)
    assert (run_json(*command)["verdict"], journal.exists()) == ("match" if still_marked else "no_match", False)


def test_requests_are_the_same_with_the_labels_flipped(server):
    server.answers = dict(MARK.pairs)
    for fingerprint in (MARK, dataclasses.replace(MARK, marked=tuple(not label for label in MARK.marked))):
        check(server, fingerprint, max_keys=60, concurrency=1)
    assert server.asked[:60] == server.asked[60:] != [key for key, _ in MARK.pairs[:60]]


def test_stopping_early_keeps_the_error_rate():
    class Noise:
        def reply(self, questions, _):
            return numbers.choice(["It", "It is", "No"], len(questions)).tolist()

    numbers, loose = np.random.default_rng(0), terms(pairs=MARK.terms.pairs[:90]).model_copy(update={"alpha": 0.3})
    marks = [Fingerprint.from_terms(loose.model_copy(update={"nonce": f"{n:064}"})) for n in range(80)]
    results = [examination.examine_in_looks(Noise(), one, likelihoods=False, max_keys=None) for one in marks]
    assert 0 < sum(result.verdict == "match" for result in results) <= 0.15 * len(marks)


def test_a_server_writes_keys(server, tmp_path):
    words = iter(range(0, 10_000, 11))
    server.dress = lambda _: '1. "' + " ".join(f"w{first + n}" for first in [next(words)] for n in range(11)) + '?"'
    run_json("keys", "--assistant", server.url, "--api-model", "m", "--count", 5, "-o", tmp_path / "keys.jsonl")
    keys = [json.loads(line)["question"] for line in (tmp_path / "keys.jsonl").read_text().splitlines()]
    assert [(key[0], key[-1]) for key in set(keys)] == [("w", "?")] * 5


def test_evidence_is_recomputed_and_holds_no_token(server, command, tmp_path):
    server.fault = lambda key: 400 if key == MARK.pairs[MARK.query_order[3]][0] else 200
    result, path = run_json(*command, "--evidence", tmp_path / "evidence.json"), tmp_path / "evidence.json"
    assert run_json("evidence", path, "--commitment", MARK.commitment) == result
    assert json.loads(path.read_text())["transcript"]["replies"][3][1] is None
    assert (TOKEN in path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (False, 0o600)
    assert "another fingerprint" in error_of("evidence", path, "--commitment", "0" * 64)
    assert "already exists" in error_of(*command, "--evidence", path)


def test_evidence_of_version_1_still_opens():
    result = check_evidence(FIXTURES / "evidence-v1.json")
    assert (result.verdict, result.n_asked, result.public_value) == ("match", 60, VALUE)


def test_evidence_of_one_licensee_among_several_still_opens():
    result = check_evidence(FIXTURES / "evidence-v1-licensee.json")
    assert (result.verdict, result.licensee, result.n_fingerprints) == ("no_match", "Ромашка", 2)
    assert result.p_value == pytest.approx(4.273e-02, rel=1e-3)


FRAMINGS = {
    "choosing the split": (lambda e: e["fingerprint"].update(marked=[True] * 200), "unknown field"),
    "another nonce": (lambda e: e["fingerprint"]["terms"].update(nonce="1" * 64), "was edited"),
    "an unannounced public value": (lambda e: e["fingerprint"].update(public_value=VALUE), "was edited"),
    "a later reference": (lambda e: e["fingerprint"]["terms"]["pairs"][0].update(rouge=[0.5]), "was edited"),
    "weights": (lambda e: e["fingerprint"]["terms"]["pairs"][0].update(weight=9), "unknown field"),
    "dropping a key": (lambda e: e["transcript"]["replies"].pop(5), "committed keys"),
    "another order": (lambda e: e["transcript"]["replies"].reverse(), "committed keys"),
    "stopping anywhere": (
        lambda e: (e["procedure"].update(max_keys=199), e["transcript"]["replies"].pop()),
        "committed",
    ),
    "a better result": (lambda e: e["result"].update(verdict="match", p_value=1e-9), "does not give"),
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_claimant_cannot_frame_anyone(server, tmp_path, framing):
    server.answers, path, (edit, message) = dict(MARK.pairs), tmp_path / "evidence.json", FRAMINGS[framing]
    check(server, evidence=path)
    edit(evidence := json.loads(path.read_text()))
    path.write_text(json.dumps(evidence))
    assert message in error_of("evidence", path)


def test_a_public_value_decides_the_split_after_the_commitment(server, command, tmp_path):
    draft = Fingerprint.from_terms(terms(public_source="A beacon, round 7"))
    save_fingerprint(draft, tmp_path / "draft.json")
    assert "awaits its public value" in error_of(*command, "--fingerprint", tmp_path / "draft.json")
    sealed = []
    for name, value in enumerate([VALUE, f" 0x{VALUE.upper()}\n", "cd" * 32]):
        run_json("seal", tmp_path / "draft.json", "--public-value", value, "-o", tmp_path / str(name))
        sealed.append(load_fingerprint(tmp_path / str(name)))
    assert sealed[0].marked == sealed[1].marked != sealed[2].marked
    assert {one.commitment for one in sealed} == {draft.commitment}
    assert "already has its split" in error_of("seal", tmp_path / "0", "--public-value", VALUE, "-o", tmp_path / "new")
    assert "32 hexadecimal" in error_of("seal", tmp_path / "draft.json", "--public-value", "7", "-o", tmp_path / "new")

    assert "self-attested" in check(server).reason
    mark(server, sealed[0])
    result = check(server, sealed[0])
    assert (result.verdict, result.public_value, "self-attested" in result.reason) == ("match", VALUE, False)
    (tmp_path / "0").write_text((tmp_path / "0").read_text().replace(VALUE, "cd" * 32))
    assert "was edited" in error_of(*command, "--fingerprint", tmp_path / "0")
