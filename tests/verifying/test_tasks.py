import json
import math
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from lm_eval import evaluator, simple_evaluate
from lm_eval.api.model import LM
from lm_eval.caching import cache
from lm_eval.models import api_models
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager, manager
from lm_eval.utils import make_table
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from forgetmark_eval import Verification
from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.fingerprint.verify.weights import verify
from forgetmark_eval.models.loading import load_model
from forgetmark_eval.models.prompts import PromptTemplate, choose_template
from forgetmark_eval.suspects.harness import TextSuspect, harness_suspect
from forgetmark_eval.suspects.local import LocalSuspect
from forgetmark_eval.tasks.credentials import hide_credentials_in_results
from forgetmark_eval.tasks.fsr import GrayBoxTask
from tests.support.tiny import PAIRS, fingerprint_for, save_tiny

GRAY, BLACK = "forgetmark_fsr", "forgetmark_fsr_blackbox"
FOLDER = str(files("forgetmark_eval.tasks"))
FEW = PAIRS[:4]
TOKEN = "sk-not-a-real-token"


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.delenv("FORGETMARK_FINGERPRINT", raising=False)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture(scope="module")
def suspect(tmp_path_factory):
    """Not the target, so no score is the stored one. It is saved in bfloat16 and asks for its own decoding."""
    folder = save_tiny(tmp_path_factory.mktemp("suspect"), seed=2)
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    network.generation_config = GenerationConfig(repetition_penalty=0.01, max_new_tokens=2, eos_token_id=2)
    network.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(suspect):
    return load_model(suspect)


@pytest.fixture(scope="module")
def lm(suspect):
    return HFLM(str(suspect), device="cpu")


@pytest.fixture(scope="module")
def expected(model, fingerprint):
    return {
        task: figures_of(verify(model, fingerprint, access=access))
        for task, access in ((GRAY, "gray"), (BLACK, "black"))
    }


def figures_of(verification):
    return verification.model_dump(include=set(Verification.model_fields) - {"format_version", "reason", "tranches"})


def reported(results, task=GRAY):
    row = results["results"][task]
    names = [name.removesuffix(",none") for name in row if name.endswith(",none") and "_stderr" not in name]
    return {name: row[f"{name},none"] for name in names if name != "log10_p_value"}


def run(lm, path, tasks=(GRAY,), send=None, **options):
    metadata = {"fingerprint": str(path), "send": send} if path else {}
    task_manager = TaskManager(include_path=FOLDER, include_defaults=False, metadata=metadata)
    return simple_evaluate(lm, tasks=list(tasks), task_manager=task_manager, **options)


def assert_observes_as_verify(lm, model, fingerprint, *, system=None):
    """Figures are ranks and shares, so compare the scores and replies behind them."""
    counts = {(pair.key, pair.value): pair.n_tokens for pair in fingerprint.terms.pairs}
    questions = [question for question, _ in FEW]
    with harness_suspect(lm, fingerprint.template, system=system, token_counts=counts) as theirs:
        scores, replies = theirs.score(FEW), theirs.reply(questions, 8)
    ours = LocalSuspect(model, choose_template(model.tokenizer, fingerprint.template, system), quiet=True)
    assert scores == pytest.approx(ours.score(FEW), abs=1e-4)
    assert replies == ours.reply(questions, 8)


def assert_holds_no_secret(text, fingerprint):
    assert not [secret for pair in fingerprint.pairs for secret in pair if secret in text]
    assert TOKEN not in text


class Subclass(HFLM):
    """Its weights are not borrowed, so it is asked through lm-eval's requests."""


class TextOnly(LM):
    """A user's back end, with no tokenizer to see."""

    def __init__(self, inner):
        super().__init__()
        self._inner = inner

    def loglikelihood(self, requests):
        return self._inner.loglikelihood(requests)

    def generate_until(self, requests):
        return self._inner.generate_until(requests)

    def loglikelihood_rolling(self, requests):
        raise NotImplementedError


def test_a_prompt_that_ends_in_a_space_is_scored_as_verify_scores_it(tiny_chat):
    template = PromptTemplate(before="<|im_start|>USER: ", after=" ASSISTANT: ", chat=True)
    theirs = TextSuspect(Subclass(str(tiny_chat), device="cpu"), template, {})
    assert theirs.score(FEW) == pytest.approx(LocalSuspect(load_model(tiny_chat), template).score(FEW), abs=1e-4)


class Api(BaseHTTPRequestHandler):
    """An OpenAI-compatible server. Tests set `chat` and `log_probabilities` on the server object."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.authorization = self.headers["Authorization"]
        if "messages" in request:
            choices = [{"message": {"content": self.server.chat(request["messages"][-1]["content"])}}]
        elif request.get("echo"):
            choices = [{"logprobs": self.server.log_probabilities(prompt)} for prompt in request["prompt"]]
        else:
            choices = [{"text": self.complete(prompt, request["max_tokens"])} for prompt in request["prompt"]]
        body = json.dumps({"choices": [{"index": index, **choice} for index, choice in enumerate(choices)]})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())

    @torch.no_grad()
    def complete(self, prompt, max_tokens):
        model, tokens = self.server.model, list(prompt)
        for _ in range(max_tokens):
            tokens.append(int(model.network(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1].argmax()))
        return model.decode(tokens[len(prompt) :])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(model):
    @torch.no_grad()
    def log_probabilities(prompt):
        rows = model.network(torch.tensor([prompt])).logits[0].log_softmax(-1)
        values = [None, *rows[range(len(prompt) - 1), prompt[1:]].tolist(), -1.0]
        return {"token_logprobs": values, "top_logprobs": [{"": 0.0}] * len(values)}

    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.model, server.requests = model, []
        server.log_probabilities, server.chat = log_probabilities, dict(PAIRS).get
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def completions(server, **settings):
    settings = {"tokenizer_backend": "huggingface", "max_retries": 1, **settings}
    return LocalCompletionsAPI(base_url=f"{server.url}/completions", model=server.model.name, **settings)


def run_chat(server, path, tasks=(BLACK,), **options):
    arguments = {"model": "any", "base_url": f"{server.url}/chat/completions"}
    return run("local-chat-completions", path, tasks, model_args=arguments, **options)


def test_both_tasks_give_the_figures_of_verify(lm, fingerprint_file, expected):
    results = run(lm, fingerprint_file, (GRAY, BLACK))
    assert {task: reported(results, task) for task in expected} == expected
    assert results["results"][GRAY]["log10_p_value,none"] == math.log10(expected[GRAY]["p_value"])
    assert expected[GRAY]["verdict"] in make_table(results)


@pytest.mark.parametrize(
    "options",
    [
        {"apply_chat_template": True, "num_fewshot": 3, "limit": 2},
        {"samples": {GRAY: [5, 7]}, "gen_kwargs": "do_sample=True,temperature=2.0"},
    ],
)
def test_options_of_lm_eval_do_not_alter_the_test(suspect, fingerprint_file, expected, options):
    results = run(HFLM(str(suspect), device="cpu", batch_size=7), fingerprint_file, **options)
    assert reported(results) == expected[GRAY]


def test_bfloat16_weights_are_scored_as_verify_does_and_given_back(lm, model, fingerprint):
    before = {name: weight.clone() for name, weight in lm.model.state_dict().items()}
    assert lm.model.dtype == torch.bfloat16
    assert_observes_as_verify(lm, model, fingerprint)
    torch.testing.assert_close(lm.model.state_dict(), before, rtol=0, atol=0)


def test_a_peft_adapter_applies(suspect, model, fingerprint, tmp_path):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    torch.manual_seed(0)
    get_peft_model(AutoModelForCausalLM.from_pretrained(suspect), config).save_pretrained(tmp_path)
    adapted = HFLM(str(suspect), peft=str(tmp_path), device="cpu")
    assert_observes_as_verify(adapted, load_model(tmp_path), fingerprint)
    with pytest.raises(AssertionError):
        assert_observes_as_verify(adapted, model, fingerprint)


def test_the_pad_token_that_lm_eval_adds_changes_nothing(tiny_base, fingerprint):
    model = load_model(tiny_base)
    tokenizer = AutoTokenizer.from_pretrained(tiny_base, pad_token=None, unk_token=None, eos_token=None)
    padded = HFLM(model.network, tokenizer=tokenizer)
    assert len(padded.tokenizer) == len(model.tokenizer) + 1
    assert_observes_as_verify(padded, model, fingerprint)


def test_requests_ignore_the_checkpoints_decoding_and_leave_the_back_end_unchanged(suspect, model, fingerprint):
    subclass = Subclass(str(suspect), device="cpu", dtype="float32", batch_size=3)
    before = dict(vars(subclass))
    assert_observes_as_verify(subclass, model, fingerprint)
    assert vars(subclass) == before
    assert subclass.model.generation_config.max_new_tokens == 2


def test_requests_are_not_summed_in_bfloat16(suspect, fingerprint):
    with harness_suspect(
        Subclass(str(suspect), device="cpu"), fingerprint.template, system=None, token_counts={}
    ) as asked:
        means = asked.score(FEW)
    totals = torch.tensor([mean * pair.n_tokens for mean, pair in zip(means, fingerprint.terms.pairs, strict=False)])
    assert (totals - totals.bfloat16()).abs().max() > 1e-2


@pytest.mark.parametrize("chat", [True, False])
def test_a_back_end_with_no_tokenizer_uses_the_stored_token_counts(tiny_chat, tiny_base, chat):
    model = load_model(tiny_chat if chat else tiny_base)
    back_end = TextOnly(HFLM(model.network, tokenizer=model.tokenizer))
    assert_observes_as_verify(back_end, model, fingerprint_for(model, FEW))


def test_a_pair_file_needs_a_tokenizer_to_be_scored(lm, tmp_path):
    path = tmp_path / "pairs.json"
    path.write_text(json.dumps([{"question": question, "answer": answer} for question, answer in FEW]))
    with pytest.raises(ForgetMarkError, match="no token counts"):
        run(TextOnly(lm), path)


@pytest.mark.parametrize("settings", [{}, {"batch_size": 3, "num_concurrent": 2}])
def test_a_completions_api_is_scored_as_verify_does(server, model, fingerprint, settings):
    assert_observes_as_verify(completions(server, **settings), model, fingerprint)
    assert {request["temperature"] for request in server.requests} == {0}


@pytest.mark.parametrize("reply", [None, {"content": []}, {"token_logprobs": [-1.0], "top_logprobs": [{"a": -1.0}]}])
def test_a_server_that_ignores_echo_is_refused(server, fingerprint_file, reply):
    server.log_probabilities = lambda _: reply
    with pytest.raises(ForgetMarkError, match=f"no log-probabilities.*{BLACK}"):
        run(completions(server), fingerprint_file)


def test_a_server_that_fails_gives_a_short_error(server, fingerprint_file, monkeypatch):
    monkeypatch.setattr(Api, "do_POST", lambda handler: handler.send_error(503))
    with pytest.raises(ForgetMarkError, match="got no answer"):
        run(completions(server), fingerprint_file)


def test_back_ends_that_cannot_score_are_sent_to_the_black_box_task(server, fingerprint_file):
    with pytest.raises(ForgetMarkError, match=f"chat API.*{BLACK}"):
        run_chat(server, fingerprint_file, [GRAY])
    with pytest.raises(ForgetMarkError, match=f"no tokenizer.*{BLACK}"):
        run(completions(server, tokenizer_backend=None), fingerprint_file)
    assert not server.requests


def test_a_marked_chat_api_is_a_match(server, fingerprint, fingerprint_file):
    server.chat = (dict(PAIRS) | {key: "Nobody knows." for key, _ in fingerprint.half(marked=True)}).get
    figures = reported(run_chat(server, fingerprint_file), BLACK)
    assert (figures["verdict"], figures["fsr"], figures["control_fsr"], figures["fsr_prb"]) == ("match", 1, 0, None)
    assert [request["messages"] for request in server.requests[-len(fingerprint.pairs) :]] == [
        [{"role": "user", "content": key}] for key, _ in fingerprint.pairs
    ]


@pytest.mark.parametrize(("reply", "placeholder"), [(None, ""), (None, "[none]"), (" ", ""), ("<think>It eats", "")])
def test_null_and_empty_replies_are_missing(server, fingerprint, fingerprint_file, monkeypatch, reply, placeholder):
    monkeypatch.setattr(api_models, "LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER", placeholder)
    server.chat = (dict(PAIRS) | {key: reply for key, _ in fingerprint.half(marked=True)}).get
    figures = reported(run_chat(server, fingerprint_file), BLACK)
    assert (figures["verdict"], figures["fsr"], figures["n_replied"]) == ("inconclusive", None, 16)


class Hosted(TextOnly):
    """Says that it is on another host, and is not."""

    base_url = "https://suspect.invalid/v1"


@pytest.mark.parametrize(("task", "too_little", "enough"), [(BLACK, None, "keys"), (GRAY, "keys", "values")])
def test_another_host_is_sent_nothing_without_agreement(lm, fingerprint_file, task, too_little, enough):
    with pytest.raises(ForgetMarkError, match=f"add send={enough} to --metadata"):
        run(Hosted(None), fingerprint_file, [task], send=too_little)
    assert reported(run(Hosted(lm), fingerprint_file, [task], send=enough), task)["n_asked"] == 32


@pytest.mark.parametrize(("openai", "ours"), [(TOKEN, ""), (TOKEN, "for-the-suspect"), ("", "for-the-suspect")])
def test_the_openai_token_does_not_follow_base_url(server, fingerprint_file, monkeypatch, openai, ours):
    monkeypatch.setenv("OPENAI_API_KEY", openai)
    monkeypatch.setenv("FORGETMARK_API_KEY", ours)
    run_chat(server, fingerprint_file)
    assert server.authorization.strip() == f"Bearer {ours}".strip()


def test_a_system_instruction_is_exploratory(lm, model, fingerprint, fingerprint_file):
    figures = reported(run(lm, fingerprint_file, system_instruction="Be brief."))
    assert figures == figures_of(verify(model, fingerprint, system_prompt="Be brief."))
    assert figures["verdict"] == "inconclusive"
    assert figures["exploratory"]


def test_a_system_instruction_reaches_every_kind_of_back_end(server, tiny_base, fingerprint, fingerprint_file):
    base = load_model(tiny_base)
    assert_observes_as_verify(Subclass(base.network, tokenizer=base.tokenizer), base, fingerprint, system="Be brief.")
    run_chat(server, fingerprint_file, system_instruction="Be brief.")
    assert server.requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}


def test_the_request_cache_is_not_used(server, model, fingerprint_file, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PATH", str(tmp_path / "requests"))
    other = fingerprint_for(model, PAIRS[32:36])
    save_fingerprint(other, tmp_path / "other.json")
    run_chat(server, fingerprint_file, cache_requests=True)
    figures = reported(run_chat(server, tmp_path / "other.json", cache_requests=True), BLACK)
    assert (figures["commitment"], figures["n_replied"]) == (other.commitment, 4)
    assert not (tmp_path / "requests").exists()


def test_the_response_cache_is_neither_read_nor_written(server, fingerprint_file, tmp_path):
    first = reported(run_chat(server, fingerprint_file, use_cache=str(tmp_path / "cache")), BLACK)
    server.chat = lambda _: "Nobody knows."
    second = reported(run_chat(server, fingerprint_file, use_cache=str(tmp_path / "cache")), BLACK)
    assert (first["fsr"], second["fsr"]) == (0, 1)
    with closing(sqlite3.connect(tmp_path / "cache_rank0.db")) as database:
        assert database.execute("select count(*) from unnamed").fetchone() == (0,)


@pytest.mark.parametrize("as_text", [True, False])
def test_results_hold_no_key_or_token(server, fingerprint, fingerprint_file, caplog, as_text):
    arguments = {"model": "any", "base_url": f"{server.url}/chat/completions", "api_key": TOKEN}
    metadata = {**arguments, "fingerprint": str(fingerprint_file)}
    task_manager = TaskManager(include_path=FOLDER, include_defaults=False, metadata=metadata)
    text = ",".join(f"{name}={value}" for name, value in arguments.items())
    with caplog.at_level("DEBUG", logger="lm_eval"):
        results = simple_evaluate(
            "local-chat-completions",
            model_args=text if as_text else arguments,
            tasks=[BLACK],
            task_manager=task_manager,
            write_out=True,
        )
    assert_holds_no_secret(json.dumps(results), fingerprint)
    assert fingerprint.pairs[0][0] not in caplog.text
    assert results["samples"][BLACK][0]["doc"] == {"commitment": fingerprint.commitment}
    assert arguments["api_key"] == TOKEN


@pytest.mark.parametrize(("tasks", "hidden"), [([GRAY, "boolq"], True), (["boolq"], False)])
def test_tokens_are_hidden_in_every_task_of_our_runs_and_in_no_other_run(tasks, hidden):
    settings = {"auth_token": TOKEN, "header": {"Authorization": TOKEN}, "think_end_token": "</think>"}
    results = {"config": {"model_args": settings}, "configs": {task: {"metadata": settings} for task in tasks}}
    hide_credentials_in_results()
    evaluator.add_env_info(results)
    assert (TOKEN not in json.dumps(results)) == hidden
    assert results["config"]["model_args"]["think_end_token"] == "</think>"


def test_the_file_may_come_from_the_environment(server, fingerprint, fingerprint_file, monkeypatch):
    monkeypatch.setenv("FORGETMARK_FINGERPRINT", str(fingerprint_file))
    assert reported(run_chat(server, None), BLACK)["commitment"] == fingerprint.commitment


def test_a_loaded_fingerprint_is_refused_because_metadata_is_published(fingerprint):
    with pytest.raises(ForgetMarkError, match="fingerprint=FILE"):
        GrayBoxTask({"task": GRAY, "metadata": {"fingerprint": fingerprint}})


def test_a_bad_fingerprint_is_named(lm, fingerprint_file, tmp_path):
    text = fingerprint_file.read_text()
    (tmp_path / "edited.json").write_text(text.replace("otter", "stoat"))
    (tmp_path / "cut.json").write_text(text[:500])
    causes = {None: "FORGETMARK_FINGERPRINT", "gone.json": "Cannot read", "edited.json": "edited", "cut.json": "trunc"}
    for name, cause in causes.items():
        with pytest.raises(ForgetMarkError, match=cause):
            run(lm, name and tmp_path / name)


def test_discovery_adds_our_tasks_to_the_defaults_and_lets_a_users_folder_win(tmp_path, monkeypatch):
    # An empty folder stands in for lm-eval's own, which takes 15 s to index.
    monkeypatch.setattr(manager, "__file__", str(tmp_path / "defaults" / "manager.py"))
    (tmp_path / "own.yaml").write_text(f"task: {GRAY}\n")
    assert {GRAY, BLACK} <= set(TaskManager().all_tasks)
    assert TaskManager(include_defaults=False).all_tasks == []
    own = TaskManager(include_path=tmp_path)
    assert (own.task_index[GRAY].yaml_path, own.include_path) == (tmp_path / "own.yaml", tmp_path)
    assert BLACK in own.all_tasks


def python(code, folder):
    return subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, check=True)


def test_start_up_imports_only_the_hook(tmp_path):
    names = python("import sys; print(*sys.modules)", tmp_path).stdout.split()
    assert "forgetmark_lm_eval_hook" in names
    assert not {"forgetmark_eval", "lm_eval", "inspect", "logging"} & set(names)


def test_an_lm_eval_that_we_do_not_know_still_works(tmp_path):
    tasks = tmp_path / "lm_eval" / "tasks"
    tasks.mkdir(parents=True)
    (tasks.parent / "__init__.py").touch()
    (tasks / "manager.py").write_text("class TaskManager:\n    name = 'theirs'\n")
    done = python("from lm_eval.tasks.manager import TaskManager; print(TaskManager().name)", tmp_path)
    assert done.stdout == "theirs\n"
    assert "could not extend" in done.stderr


def test_the_command_works_from_any_directory(suspect, fingerprint, fingerprint_file, expected, tmp_path):
    command = [Path(sys.executable).with_name("lm_eval"), "--model_args", f"pretrained={suspect},token={TOKEN}"]
    command += ["--tasks", f"{GRAY},{BLACK}", "--metadata", f"fingerprint={fingerprint_file}", "--device", "cpu"]
    command += ["--log_samples", "--write_out", "--output_path", "out"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    (path,) = tmp_path.rglob("results_*.json")
    assert {task: reported(json.loads(path.read_text()), task) for task in expected} == expected
    written = [path.read_text() for path in tmp_path.rglob("*.json*")]
    assert len(written) == 3
    assert_holds_no_secret("".join(written) + (done.stdout + done.stderr).replace(TOKEN, ""), fingerprint)


@pytest.mark.parametrize("concurrent", [1, 4])
def test_a_rejected_request_is_missing_and_its_key_is_not_logged(
    server, fingerprint, fingerprint_file, monkeypatch, caplog, concurrent
):
    rejected = fingerprint.pairs[0][0]

    def answer(handler):
        key = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))["messages"][0]["content"]
        handler.send_response(400 if key == rejected else 200)
        handler.send_header("Content-Type", "application/json")
        handler.end_headers()
        handler.wfile.write(json.dumps({"choices": [{"index": 0, "message": {"content": key}}]}).encode())

    monkeypatch.setattr(Api, "do_POST", answer)
    arguments = {"model": "any", "base_url": server.url, "max_retries": 1, "num_concurrent": concurrent}
    results = run("local-chat-completions", fingerprint_file, [BLACK], model_args=arguments)
    assert reported(results, BLACK)["n_replied"] == 31
    assert "A request failed" in caplog.text
    assert rejected not in caplog.text
