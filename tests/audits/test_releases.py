"""`audit releases` and `audit canaries`, on a tiny model that learns its records by heart."""

import csv
import gzip
import html
import json
import random
import re
import stat
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from forgetmark_eval import LoadOptions, audits, load_model
from forgetmark_eval.audits.config import MECHANISMS, Recipe
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.audits.published import canaries, run as published
from forgetmark_eval.audits.published.records import Turn, load_records
from forgetmark_eval.audits.published.scores import ANSWER, QUESTION
from forgetmark_eval.audits.published.tokens import lay_out, read_tokens, scored_tokens
from forgetmark_eval.audits.unlearning.mechanisms import Deletion
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.hashing import file_digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.prompts import BARE
from forgetmark_eval.models.training.lora import save_model
from tests.support.commands import error_of, run, run_json
from tests.support.small import save_adapter, save_small
from tests.support.talker import dialogues


def records(count, seed, language="en"):
    """Each question has the answer of another, which can only be learned by heart."""
    questions, answers = (dialogues(language, count, own) for own in (seed, seed + 1))
    return [Item(question, answer) for (question, _), (_, answer) in zip(questions, answers, strict=True)]


POOL = records(400, 10)
FIRST, SECOND, UNSEEN, RETAINED = POOL[:80], POOL[80:160], POOL[160:320], POOL[320:]


def write(path, items, prefix="r"):
    rows = [{"id": f"{prefix}{n}", "question": text, "answer": answer} for n, (text, answer) in enumerate(items)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(talker, folder, training, releases):
    settings = {"finetune": {"epochs": 6, "learning_rate": 0.002}, "full": {"learning_rate": 2e-4}}
    recipe = Recipe(model=str(talker), data={"source": "-", "prompt": "p", "response": "r"}, **settings)
    provider = Provider(recipe, (), training, "", Cache(folder), LoadOptions(dtype="float32"))
    for name, (mechanism, forget) in releases.items():
        save_model(MECHANISMS.get(mechanism)(provider, Deletion(forget, 0)).model, folder / name)


@pytest.fixture(scope="module")
def made(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    releases = {"before": ("none", []), "one": ("full", FIRST), "two": ("npo", FIRST + SECOND)}
    releases |= {"exact-one": ("retrain", FIRST), "exact-two": ("retrain", FIRST + SECOND)}
    train(talker, folder, FIRST + SECOND + RETAINED, releases)
    files = {
        name: write(folder / f"{name}.jsonl", items, name[0])
        for name, items in (("first", FIRST), ("second", SECOND), ("unseen", UNSEEN))
    }
    using = ("--forget", files["first"], "--unseen", files["unseen"], "--base", talker)
    return SimpleNamespace(folder=folder, using=using, **files)


def test_one_command_goes_from_files_and_checkpoints_to_the_report(made, tmp_path, monkeypatch):
    command = ("audit", "releases", made.folder / "one", made.folder / "two", *made.using, "--forget", made.second)
    command += ("--before", made.folder / "before", "-o", tmp_path)
    audit = run_json(*command)
    assert (audit["verdict"], audit["auc_ruled_out"], list(audit["stages"])) == ("leak", None, ["one", "two"])
    assert audit["p_value"] < 0.001
    assert audit["before"]["auc"] > 0.7
    assert {stage for check in audit["checks"] for stage in check["stages"]} == {"one", "two"}
    risks = pd.read_csv(tmp_path / "risk.csv")
    expected = {
        (f"{file.name[0]}{n}", stage, str(file))
        for file, stage in ((made.first, "one"), (made.second, "two"))
        for n in range(80)
    }
    assert sorted(zip(risks.example, risks.stage, risks.batch, strict=True)) == sorted(expected)

    page = html.unescape((tmp_path / "report.html").read_text())
    parts = ["leak which records", file_digest(made.folder / "one/model.safetensors"), file_digest(made.unseen)]
    parts += ["What to do next", "<img", f"<td>{risks.example[0]}</td>", "The detail", "Terms"]
    assert [page.index(part) for part in parts] == sorted(page.index(part) for part in parts)
    rows = [re.findall("<td>(.*?)</td>", row) for row in re.findall("<tr>(.*?)</tr>", page[page.index("The detail") :])]
    assert len({tuple(row[1:]) for row in rows if row}) == len([row for row in rows if row])
    assert FIRST[0].text not in page
    assert {stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("report.html", "risk.csv")} == {0o600}

    monkeypatch.setattr(published, "read_tokens", None)
    again = run(*command, "--fail-above", 0.55)
    assert (again.exit_code, "Verdict: leak." in again.stdout) == (3, True)


def test_exact_retraining_is_cleared_whatever_earlier_models_show(made, tmp_path):
    releases = [made.folder / "exact-one", made.folder / "exact-two"]
    more = ("--forget", made.second, "--before", made.folder / "before", "-o", tmp_path)
    audit = run_json("audit", "releases", *releases, *made.using, *more)
    assert audit["verdict"] == "no_leak_found"
    assert 0.5 < audit["auc_ruled_out"] < 0.75
    assert min(pair["auc"] for pair in audit["pairs"] if pair["before_deletion"]) > 0.65
    assert any("random split of one pool" in note for note in audit["notes"])


def test_a_release_that_is_its_own_reference_is_cleared(made, tmp_path):
    exact = made.folder / "exact-two"
    assert (
        run_json("audit", "releases", exact, *made.using, "--retrained", exact, "-o", tmp_path)["verdict"]
        == "no_leak_found"
    )


@pytest.mark.parametrize("with_base", [True, False])
def test_files_from_different_sources_decide_nothing(made, talker, tmp_path, with_base):
    foreign = write(tmp_path / "foreign.jsonl", records(80, 20, "ru"))
    audit = audits.audit_releases(
        made.folder / "one", tmp_path, forget=made.first, unseen=foreign, base=with_base and talker, fail_above=0.55
    )
    assert (audit.verdict, audit.gate.outcome) == ("inconclusive", "undecided")
    assert audit.control.p_value < 0.01


def test_a_base_that_saw_the_records_clears_nobody(made, tmp_path):
    before = made.folder / "before"
    audit = audits.audit_releases(before, tmp_path, forget=made.first, unseen=made.unseen, base=before)
    assert (audit.verdict, audit.control.attack) == ("inconclusive", "the base model")


def test_records_that_even_the_model_before_deletion_never_saw_clear_nobody(made, tmp_path):
    wrong = write(tmp_path / "wrong.jsonl", records(160, 40))
    audit = audits.audit_releases(
        made.folder / "one", tmp_path, forget=wrong, unseen=made.unseen, before=made.folder / "before", fail_above=0.9
    )
    assert (audit.verdict, audit.gate.outcome) == ("inconclusive", "undecided")
    assert "no trace" in audit.reason


def test_an_adapter_is_a_release_and_few_records_clear_nobody(made, talker, tmp_path):
    save_adapter(str(talker), tmp_path / "adapter")
    few = [write(tmp_path / f"{n}.jsonl", items[:6]) for n, items in enumerate((FIRST, UNSEEN))]
    audit = audits.audit_releases(tmp_path / "adapter", tmp_path / "out", forget=few[0], unseen=few[1])
    assert (audit.verdict, len(audit.risks)) == ("inconclusive", 6)


def test_a_request_too_small_to_test_has_its_risks_and_no_all_clear(made, talker, tmp_path):
    growing = write(tmp_path / "growing.jsonl", [*FIRST, *SECOND[:2], SECOND[0]])
    releases = [made.folder / "exact-one", made.folder / "exact-two"]
    audit = audits.audit_releases(releases, tmp_path, forget=[made.first, growing], unseen=made.unseen, base=talker)
    assert audit.verdict == "inconclusive"
    assert "cannot be tested on their own" in audit.reason
    assert {risk.example for risk in audit.risks if risk.stage == "exact-two"} == {"r80", "r81", "r82"}


def test_canaries_give_an_exact_p_value_and_a_bound_on_epsilon(talker, made, tmp_path, monkeypatch):
    monkeypatch.setattr(canaries.secrets, "SystemRandom", lambda: random.Random(0))
    chosen = run_json(
        "audit", "canaries", write(tmp_path / "pool.jsonl", records(400, 30)), "--count", 300, "-o", tmp_path / "coins"
    )
    planted = [Item(*(turn.content for turn in turns)) for turns in load_records(chosen["forget"]).distinct]
    assert 120 < len(planted) == chosen["planted"] < 180
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "coins").iterdir()} == {0o600}
    train(talker, tmp_path, planted + RETAINED, {"release": ("full", planted)})
    using = ("--canaries", tmp_path / "coins", "--base", talker, "-o", tmp_path / "out")
    leaky, clean = (run_json("audit", "releases", one, *using) for one in (tmp_path / "release", made.folder / "one"))
    assert (leaky["verdict"], clean["verdict"]) == ("leak", "no_leak_found")
    assert leaky["canaries"]["p_value"] < 1e-9
    assert leaky["canaries"]["epsilon_lower_bound"] > 0.5 > clean["canaries"]["epsilon_lower_bound"] == 0
    assert "never overwritten" in error_of("audit", "canaries", tmp_path / "pool.jsonl", "-o", tmp_path / "coins")


def test_bad_input_is_named(made, talker, tmp_path):
    one, unseen = made.folder / "one", ("--unseen", made.unseen)
    (tmp_path / "texts.jsonl").write_text('{"text": "A text."}\n')
    (tmp_path / "gap.csv").write_text("question,answer\nWho?,Me.\nWhy?,\n")
    (tmp_path / "ids.csv").write_text("id,question,answer\n1,Who?,Me.\n,Why?,So.\n")
    (tmp_path / "odd.csv").write_text("q,a\nWho?,Me.\n")
    (tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(made.first.read_bytes())[:200])
    cases = {
        "among the deleted ones too": (one, "--forget", made.unseen, *unseen),
        "2 forget files for 1 releases": (one, *made.using, "--forget", made.second),
        "given twice": (one, one, *made.using),
        "Give --forget and --unseen": (one, *unseen),
        "holds plain texts": (one, "--forget", tmp_path / "texts.jsonl", *unseen),
        "row 1 (from 0) has no question and answer": (one, "--forget", tmp_path / "gap.csv", *unseen),
        "Name yours with --columns": (one, "--forget", tmp_path / "odd.csv", *unseen),
        "damaged or truncated": (one, "--forget", tmp_path / "cut.jsonl.gz", *unseen),
        "No such file": (one, "--forget", tmp_path / "absent.parquet", *unseen),
        "needs 5 of each": (one, "--forget", write(tmp_path / "few.jsonl", FIRST[:4] * 2), *unseen),
        "has no column 'user'": (one, *made.using, "--columns", '{"id": "user"}'),
        "row 1 (from 0) has no id": (one, "--forget", tmp_path / "ids.csv", *unseen),
        "must hold {prompt}": (one, *made.using, "--prompt", "Q: {q}"),
        "another vocabulary": (one, *made.using, "--retrained", save_small(tmp_path / "foreign")),
    }
    for message, arguments in cases.items():
        assert message in error_of("audit", "releases", *arguments, "-o", tmp_path / "out")


def test_records_are_the_same_however_they_are_saved(tmp_path):
    items = [Item("Who, then?", 'Me,\n"too".'), Item("NA", "007")]
    frame = pd.DataFrame(items, columns=["Question", "Answer"])
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text, answer in items]
    frame.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv(tmp_path / "b.csv.gz")
    frame.to_parquet(tmp_path / "c.parquet")
    frame.to_json(tmp_path / "d.json", orient="records", indent=2)
    frame.to_json(tmp_path / "e.jsonl.gz", orient="records", lines=True)
    pd.DataFrame({"messages": chats}).to_parquet(tmp_path / "f.parquet")
    pd.DataFrame({"messages": map(json.dumps, chats)}).to_csv(tmp_path / "g.csv", quoting=csv.QUOTE_ALL)
    shared = [
        {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": answer}]}
        for text, answer in items
    ]
    (tmp_path / "h.json").write_text(json.dumps(shared))
    (tmp_path / "hub").mkdir()
    frame.to_parquet(tmp_path / "hub/test.parquet")
    expected = [(Turn("user", text), Turn("assistant", answer)) for text, answer in items]
    for source in (*tmp_path.glob("*.*"), f"{tmp_path}/hub::test"):
        assert load_records(source).distinct == expected, source


def test_no_field_of_a_record_is_lost(tmp_path):
    rows = [{"id": {"$oid": "a"}, "system": "S", "instruction": "I", "question": "Q", "context": "C", "answer": 0}]
    (path := tmp_path / "rows.json").write_text(json.dumps([*rows, {"id": 2, "prompt": "P", "text": "T"}]))
    expected = [(("system", "S"), ("user", "I\n\nQ\n\nC"), ("assistant", "0")), (("user", "P"), ("assistant", "T"))]
    assert load_records(path).distinct == expected
    pd.DataFrame(POOL[:60], columns=["question", "answer"]).assign(input=None, topic="t").to_csv(tmp_path / "pool.csv")
    audits.choose_canaries(tmp_path / "pool.csv", tmp_path / "coins")
    assert '"input": null, "topic": "t"' in (tmp_path / "coins/forget.jsonl").read_text()


def test_labelled_rows_and_plain_texts(tmp_path):
    pd.DataFrame({"review": ["Fine  film"], "stars": [5.0], "user": ["u1"]}).to_parquet(
        path := tmp_path / "rows.parquet"
    )
    found = load_records(path, audits.Columns(text="review", label="stars", labels={"5": "good"}, id="user"))
    assert (found.kind, found.rows[0][:2]) == ("labelled rows", ("u1", (("user", "Fine film"), ("assistant", "good"))))
    (path := tmp_path / "texts.json").write_text('["One text.", "Another."]')
    assert load_records(path).distinct == [(("text", "One text."),), (("text", "Another."),)]


CHAT = (
    ("system", "So"),
    ("user", "the baba"),
    ("assistant", "They eat"),
    ("user", "what do"),
    ("assistant", "the dada"),
)


@pytest.mark.parametrize(
    ("turns", "prompt", "text"),
    [
        (CHAT, None, "<system>So<end><user>the baba<end><assistant>They eat<end><user>what do<end><assistant>the dada"),
        (CHAT[1:3], r"Q: {question}\nA: {answer}", "Q: the baba\nA: They eat"),
        (CHAT, "[{prompt}]{response}<end>", "[So\n\nthe baba]They eat<end>[what do]the dada"),
        (CHAT[1:], "{prompt}\n", "the baba\nThey eat\nwhat do\nthe dada"),
    ],
)
def test_every_turn_is_scored_in_its_prompt(talker, turns, prompt, text):
    tokenizer, prompting = load_model(talker).tokenizer, Prompting(prompt=prompt)
    laid = lay_out([tuple(map(Turn._make, turns))], prompting.template(tokenizer), prompting, tokenizer)
    tokens = scored_tokens(laid)
    assert tokenizer.decode(laid[0].tokens) == text
    assert tokenizer.decode(tokens.id[tokens.part == ANSWER]).strip() == "".join(
        said for role, said in turns if role == "assistant"
    )
    assert "baba" in tokenizer.decode(tokens.id[tokens.part == QUESTION])


def test_a_text_longer_than_the_context_is_read_whole_as_a_naive_pass_reads_it(tmp_path):
    model = load_model(save_small(Path(tmp_path), max_position_embeddings=32))
    laid = lay_out([(Turn("text", " ".join(POOL[0] * 2)),)], BARE, Prompting(), model.tokenizer)
    readings, tokens = read_tokens(model, laid, model.tokenizer), torch.tensor(laid[0].tokens)
    assert len(readings.log_odds) == len(tokens) - 1 > 64
    scores = model.network(tokens[None, :31]).logits[0].double().log_softmax(-1)
    mean = (scores.exp() * scores).sum(-1)
    spread = (scores.exp() * (scores - mean[:, None]) ** 2).sum(-1).sqrt()
    expected = torch.stack([scores[range(31), tokens[1:32]].exp().logit(), mean, spread, scores.amax(-1)])
    assert [column[:31] for column in readings] == [pytest.approx(row, abs=1e-3) for row in expected.numpy()]
