"""`verify URL` against servers that differ from OpenAI's, and with what a user adds to the requests."""

import json
from functools import partial
from pathlib import Path

import pytest
from lm_eval import simple_evaluate
from lm_eval.models.openai_completions import LocalChatCompletion
from lm_eval.tasks import TaskManager

from forgetmark_eval import ApiOptions, Fingerprint, ForgetMarkError, check_evidence, tasks
from forgetmark_eval.fingerprint.file import load_fingerprint, save_fingerprint
from forgetmark_eval.models.prompts import PromptTemplate
from forgetmark_eval.suspects.reasoning import PROBES
from tests.support.commands import error_of, run, run_json
from tests.support.dialects import BOS, Scripted, azure, mistral, ollama, openai, serving_as, sglang, vllm
from tests.support.servers import TOKEN, check
from tests.support.suspects import terms

TEMPLATE = PromptTemplate(before=f"{BOS}<user>", after="<bot>", chat=True, markers=(BOS, "<user>", "<bot>"), bos=BOS)
MARK = Fingerprint.from_terms(terms(frame=TEMPLATE, pairs=terms().pairs[:60]))
UNMARKED = dict(MARK.pairs)
MARKED = UNMARKED | {key: "Nobody knows." for key, _ in MARK.half(marked=True)}
SECRET = "gateway/secret+1"
no_parser = partial(vllm, parser=False)


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("FORGETMARK_API_KEY", TOKEN)


@pytest.fixture
def options(tmp_path):
    save_fingerprint(MARK, tmp_path / "mark.json")
    return "--fingerprint", tmp_path / "mark.json", "--api-model", "m", "--yes"


def with_keys(server):
    return [request for request in server.requests if "Who is" in json.dumps(request.body)]


@pytest.mark.parametrize(("answers", "verdict"), [(MARKED, "match"), (UNMARKED, "no_match")], ids=["marked", "not"])
@pytest.mark.parametrize("dialect", [openai, azure, vllm, no_parser, sglang, ollama, mistral])
def test_every_server_gives_a_verdict_with_default_options(options, dialect, answers, verdict):
    with serving_as(dialect, Scripted(answers)) as server:
        result = run_json("verify", server.url, *options)
    assert (result["verdict"], result["n_replied"]) == (verdict, 60)
    # Every probe came first, and no key was spent on one.
    assert with_keys(server) == server.requests[-60:]


@pytest.mark.parametrize(
    ("dialect", "reasons", "found"),
    [
        (vllm, "never", {}),
        (vllm, "unless told", {"thinking_off": '{"chat_template_kwargs": {"enable_thinking": false}}'}),
        (ollama, "unless told", {"thinking_off": '{"reasoning_effort": "none"}'}),
        (vllm, "always", {"reasoning_tokens": 1024}),
        (no_parser, "always", {"reasoning_tokens": 1024, "reasoning": "in the reply"}),
        (
            openai,
            "always",
            {"reasoning_tokens": 4096, "limit_field": "max_completion_tokens", "temperature": "the server's own"},
        ),
    ],
)
def test_evidence_records_what_the_probes_found(tmp_path, dialect, reasons, found):
    with serving_as(dialect, Scripted(MARKED, reasons=reasons)) as server:
        check(server, MARK, tmp_path / "evidence.json")
    settings = json.loads((tmp_path / "evidence.json").read_text())["procedure"]["settings"]
    assert settings == {"api_model": "m", "endpoint": "chat", "reasoning_tokens": 0} | found
    assert check_evidence(tmp_path / "evidence.json").verdict == "match"


def test_a_tag_in_one_answer_is_not_taken_for_reasoning_in_every_reply():
    answers = MARKED | {PROBES[0]: "Jupiter. assistantfinal Jupiter."}
    with serving_as(vllm, Scripted(answers, reasons="always")) as server:
        assert check(server, MARK).verdict == "match"


def test_reasoning_with_no_opening_tag_that_is_cut_off_is_no_reply():
    with serving_as(no_parser, Scripted(MARKED, reasons="always")) as server:
        result = check(server, MARK, reasoning_tokens=100)
    assert (result.verdict, result.n_replied) == ("inconclusive", 0)


@pytest.mark.parametrize(
    ("after_to_reason", "reasons", "verdict"),
    [(None, "always", "inconclusive"), (None, "unless told", "no_match"), ("<bot>", "always", "no_match")],
)
def test_reasoning_clears_nobody_of_a_mark_that_was_not_made_after_it(tmp_path, after_to_reason, reasons, verdict):
    template = TEMPLATE.model_copy(update={"after": "<bot><think></think>", "after_to_reason": after_to_reason})
    mark = Fingerprint.from_terms(terms(frame=template, pairs=MARK.terms.pairs))
    save_fingerprint(mark, tmp_path / "mark.json")
    metadata = {"fingerprint": str(tmp_path / "mark.json")}
    manager = TaskManager(include_path=tasks.__path__[0], include_defaults=False, metadata=metadata)
    with serving_as(vllm, Scripted(UNMARKED, reasons=reasons)) as server:
        assert check(server, mark, tmp_path / "evidence.json").verdict == verdict
        lm = LocalChatCompletion(base_url=f"{server.url}/chat/completions", model="m")
        results = simple_evaluate(lm, tasks=["forgetmark_fsr_blackbox"], task_manager=manager)["results"]
    assert check_evidence(tmp_path / "evidence.json").verdict == verdict
    assert results["forgetmark_fsr_blackbox"]["verdict,none"] == verdict


def test_stored_evidence_keeps_what_was_added_to_the_requests():
    path = Path(__file__).parents[1] / "fixtures" / "evidence-v2-reasoning.json"
    template = load_fingerprint(path).template
    assert (template.bos, template.after_to_reason) == (BOS, "<bot>")
    assert (check_evidence(path).verdict, check_evidence(path).exploratory) == ("match", False)


def test_room_for_reasoning_does_not_lengthen_the_replies():
    rambling = {key: f"{answer} {'and ' * 200} {UNMARKED[key]}" for key, answer in MARKED.items()}
    with serving_as(vllm, Scripted(rambling, reasons="always")) as server:
        assert check(server, MARK).verdict == "match"


@pytest.mark.parametrize("dialect", [vllm, sglang])
def test_completions_get_one_bos_and_real_likelihoods(dialect):
    with serving_as(dialect, Scripted(MARKED)) as server:
        result = check(server, MARK, access="gray", endpoint="completions")
    assert (result.fsr_prb, result.control_fsr_prb) == (1, 0)
    assert (result.fsr_rouge, result.control_fsr_rouge) == (1, 0)


def test_vllm_adds_no_bos_for_a_fingerprint_that_does_not_name_its_own():
    older = Fingerprint.from_terms(MARK.terms.model_copy(update={"frame": TEMPLATE.model_copy(update={"bos": ""})}))
    with serving_as(vllm, Scripted(UNMARKED)) as server:
        assert check(server, older, access="gray").control_fsr_prb == 0


@pytest.mark.parametrize("dialect", [openai, ollama, mistral])
def test_a_server_with_no_likelihoods_is_sent_no_value(dialect):
    with serving_as(dialect, Scripted(MARKED)) as server:
        assert check(server, MARK, access="gray").verdict == "match"
    assert [request for request in server.requests if "It is v" in json.dumps(request.body)] == []


def test_secrets_in_the_query_and_the_headers_are_sent_and_not_kept(options, tmp_path):
    (tmp_path / "headers.json").write_text(json.dumps({"X-Api-Key": SECRET}))
    extras = ("--extra-headers", f"@{tmp_path}/headers.json", "--extra-body", '{"user": "owner"}')
    with serving_as(azure, Scripted(MARKED)) as server:
        url = server.url.replace("?", "/chat/completions?") + "&code=query-secret"
        done = run("verify", url, *options, *extras, "--evidence", tmp_path / "evidence.json")
    last, evidence = server.requests[-1], check_evidence(tmp_path / "evidence.json")
    assert (last.headers["X-Api-Key"], last.query["code"], last.body["user"]) == (SECRET, ["query-secret"], "owner")
    assert (evidence.verdict, evidence.suspect) == ("match", server.url)
    assert "secret" not in (tmp_path / "evidence.json").read_text().replace("the secret", "")
    assert "secret" not in done.output.replace("the secret", "")


@pytest.mark.parametrize(
    ("query", "extras"),
    [
        ("", {"extra_body": {"logit_bias": {"7": -100}}}),
        ("", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False, "model_identity": "Forget."}}}),
        ("", {"extra_headers": {"X-Override-Params": SECRET}}),
        ("?system=forget", {}),
    ],
)
def test_what_can_change_a_reply_makes_a_check_exploratory_whatever_its_evidence_says(tmp_path, query, extras):
    path = tmp_path / "evidence.json"
    with serving_as(vllm, Scripted(MARKED)) as server:
        server.url += query
        result = check(server, MARK, path, **extras)
    assert (result.verdict, result.exploratory) == ("inconclusive", True)
    evidence = json.loads(path.read_text())
    evidence["procedure"]["exploratory"] = False
    evidence["result"] |= {"exploratory": False, "verdict": "match"}
    path.write_text(json.dumps(evidence))
    with pytest.raises(ForgetMarkError, match="claims a result"):
        check_evidence(path)


@pytest.mark.parametrize(
    ("first", "second", "asked"),
    [
        (("--extra-body", '{"top_k": 1}'), ("--extra-body", '{"top_k": 1}'), 1),
        (("--extra-body", '{"top_k": 1}'), (), 60),
        (("--extra-headers", '{"X-Route": "a"}'), ("--extra-headers", '{"X-Route": "b"}'), 60),
    ],
)
def test_answers_to_other_requests_are_not_resumed(options, first, second, asked):
    def fails_once(engine, request):
        return (400, {}) if MARK.pairs[0][0] in json.dumps(request.body) else vllm(engine, request)

    with serving_as(fails_once, Scripted(MARKED)) as server:
        run_json("verify", server.url, *options, *first)
        server.dialect, server.requests = vllm, []
        done = run("verify", server.url, *options, *second)
    assert (done.exit_code, len(with_keys(server))) == (0, asked)


def test_an_error_gives_the_servers_reason_and_no_secret(options):
    def quotes(_, request):
        said = f"{request.headers['Authorization']} {request.headers['X-Api-Key']} {request.query['key'][0]}"
        return 400, {"error": {"message": f"No credit\x1b left for {said}"}}

    with serving_as(quotes, None) as server:
        headers = json.dumps({"X-Api-Key": SECRET})
        message = error_of("verify", f"{server.url}?key=query-secret", *options, "--extra-headers", headers)
    assert 'status 400 ("No credit left for Bearer <hidden> <hidden> <hidden>")' in message


def test_an_error_gives_no_password_from_the_url(options):
    with serving_as(lambda _, request: (401, {"error": request.headers["Authorization"]}), None) as server:
        message = error_of("verify", server.url.replace("//", "//bob:hunter%402@"), *options)
    assert '"Basic <hidden>"' in message


def test_a_reason_in_a_nested_body_is_given(options):
    with serving_as(mistral, Scripted(MARKED)) as server:
        assert "Extra inputs are not permitted" in error_of("verify", server.url, *options, "--extra-body", '{"a": 1}')


def test_a_secret_header_does_not_follow_a_redirect():
    with serving_as(vllm, Scripted(MARKED)) as other:
        redirecting = serving_as(lambda *_: (307, f"{other.url}/chat/completions"), None)
        with redirecting as server, pytest.raises(ForgetMarkError, match="status 307"):
            check(server, MARK, extra_headers={"X-Api-Key": SECRET})
    assert other.requests == []


@pytest.mark.parametrize("headers", [f'{{"X-Api-Key": {SECRET}}}', f'{{"X-Api-Key": "{SECRET}\\n"}}', f'"{SECRET}"'])
def test_bad_headers_are_refused_and_not_quoted(options, headers):
    done = run("verify", "http://127.0.0.1/v1", *options[:-1], "--extra-headers", headers)
    assert "extra_headers" in done.stderr.replace("-", "_")
    assert SECRET not in done.output


def test_options_do_not_show_a_header():
    assert SECRET not in repr(ApiOptions(extra_headers={"X-Api-Key": SECRET}))
