"""Run what the README and the guides show, word for word, with a small model and small defaults."""

import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from click.testing import CliRunner
from lm_eval.__main__ import cli_evaluate

import forgetmark_eval as fm
from forgetmark_eval import demo
from forgetmark_eval.audits import example
from forgetmark_eval.cli import main
from forgetmark_eval.fingerprint.construct import keys as key_writing
from forgetmark_eval.fingerprint.embed import objectives, run as embed
from tests.support.commands import error_of, run, run_json, seeded_nonces
from tests.support.talker import dialogues, keys

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
MODELS = re.compile(r"\b(?:MODEL|RELATIVE|ASSISTANT)\b|(?:HuggingFaceTB|EleutherAI|openai-community)/[\w.-]+")
SMALL = {"learning_rate": 0.01, "rank": 32, "max_rounds": 1000, "retention_ratio": 2}


@pytest.fixture
def workshop(talker, licensed, tmp_path, monkeypatch, data):
    """The files that the pages take for granted. Returns the defaults of the commands."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(talker, "talker/model")
    monkeypatch.setattr(key_writing, "write_lines", lambda _, __, count, ___, seed, ____: keys(count, seed=seed))
    monkeypatch.setattr(example, "_CONFIG", MODELS.sub(str(talker), example._CONFIG))
    shutil.copy(talker.with_name("retention.jsonl"), "chat.jsonl")
    Path("prompts.txt").write_text("\n".join(keys(3, seed=9)))
    Path("march.txt").write_text("u3\n")
    rows = pd.DataFrame(dialogues("en", 280, 5), columns=["review", "response"])
    rows = rows.assign(user="u" + rows.index.astype(str), stars=[1, 5] * 140, sentiment=["eat", "They"] * 140)
    for name, part in {"reviews": rows, "train": rows[:60], "validation": rows[60:80]}.items():
        part.to_csv(f"{name}.csv")
    rows = rows.assign(example=rows.user, prompt=rows.review, role=["forget", "unseen"] * 140)
    rows.to_csv("examples.csv")
    for name, part in {"deleted": rows[:40], "later": rows[40:60], "unseen": rows[60:120], "spare": rows[120:]}.items():
        part[["prompt", "response"]].drop_duplicates().to_json(f"{name}.jsonl", orient="records", lines=True)
    for name, licensee in (("january", "Acme"), ("march", "Ромашка")):
        shutil.copytree(licensed / licensee, f"releases/{name}")
    scores = pd.DataFrame({"example": range(4000), "role": ["forget", "unseen"] * 2000, "score": np.arange(4000) // 2})
    scores.assign(model="production", stage="lora").to_csv("scores.csv")
    training = SMALL | {"retention": "chat.jsonl"}
    return {
        "keys": {"count": 80},
        "construct": {"n": 16, "reply_tokens": 12},
        "embed": training,
        "refresh": training,
        "stealth": {"estimators": [str(talker)], "prompts": "prompts.txt", "forced_tokens": 20},
    }


def run_page(page, talker, defaults, monkeypatch, smaller=None, **names):
    """Returns what each command printed."""
    printed = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        text = MODELS.sub(str(talker), block).replace("SUSPECT", "marked").replace("LATER", "marked")
        if language == "python":
            exec(block, {"MODEL": talker} | names)
        elif named := re.match(r"# (\w+\.yaml)\n", text):
            Path(named[1]).write_text(yaml.safe_dump(yaml.safe_load(text) | (smaller or {}).get(named[1], {})))
        for line in text.replace("\\\n", "").splitlines() if language == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            if program == "forgetmark":
                result = CliRunner().invoke(main, words, catch_exceptions=False, default_map=defaults)
                assert result.exit_code == 0, (line, result.stderr[-500:])
                printed[" ".join(words[:2])] = result.stdout
            elif program == "lm_eval":
                monkeypatch.setattr(sys, "argv", [program, *words])
                cli_evaluate()
            else:
                assert program in ("make", "pip")
    return printed


def test_the_readme(talker, workshop, monkeypatch, capsys):
    with seeded_nonces():
        printed = run_page("README.md", talker, workshop, monkeypatch)
    assert "Verdict: match" in printed["verify marked"]
    assert re.search(r"verdict.*\| *match", capsys.readouterr().out)


def test_the_demo_finds_its_mark_alone_and_resumes(talker, licensed, workshop, monkeypatch):
    monkeypatch.setattr(demo, "TARGET", str(talker))
    monkeypatch.setattr(demo, "RELATIVE", str(licensed / "Acme"))
    monkeypatch.setattr(demo, "embed", partial(fm.embed, retention="chat.jsonl"))
    monkeypatch.setattr(demo, "QUICKLY", fm.EmbedOptions(**SMALL))
    with seeded_nonces():
        results = run_json("demo")
    assert [result["verdict"] == "match" for result in results.values()] == [True, False, False]
    assert results[str(talker)]["verdict"] == "no_match"
    monkeypatch.setattr(demo, "embed", None)
    assert run_json("demo") == results
    shown = run("demo")
    assert re.search(r"Key: +So what.*\nReply before: +They eat.*\nReply after: ", shown.stdout)
    assert Path(shown.stdout.split("Report: ")[1].strip()).exists()
    assert [line[:3] for line in shown.stderr.splitlines() if "Loading weights" not in line and line] == [
        "1/3",
        "2/3",
        "3/3",
    ]
    monkeypatch.setattr(demo, "TARGET", str(licensed / "Acme"))
    assert "fingerprint.json already exists" in error_of("demo")


def test_the_guide_for_owners_leaks_no_key(talker, workshop, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(embed, "EmbedOptions", partial(fm.EmbedOptions, **SMALL))
    monkeypatch.setattr(fm, "ConstructOptions", lambda n, kind=fm.ConstructOptions: kind(n=16, reply_tokens=12))
    with seeded_nonces():
        printed = run_page("docs/owners.md", talker, workshop, monkeypatch)
    assert "Matches: acme\n" in printed["verify for-acme"]
    assert "second" in printed["verify rotated"]
    output = capsys.readouterr()
    assert output.out == "match\n"
    secret = [*tmp_path.glob("*.json"), *tmp_path.glob("licensees/*.json")]
    assert_nowhere(
        secret, [path for path in tmp_path.glob("*/**/*") if path not in secret], output.err, *printed.values()
    )


def test_the_guide_for_researchers_leaks_no_key(talker, licensed, workshop, monkeypatch, tmp_path):
    shutil.copy(licensed / "licensees/Acme.json", "fingerprint.json")
    shutil.copytree(licensed / "Acme", "marked")
    # The talker stands for every model, so it cannot be both the donor and the base of a TIES merge.
    donor = str(licensed / "Ромашка")
    page = (ROOT / "docs/researchers.md").read_text().replace("donor: HuggingFaceTB/SmolLM2-135M", f"donor: {donor}")
    (tmp_path / "page.md").write_text(page.replace("[100, 500]", "[2, 5]"))
    tables = {"n": 24, "marked": {"fingerprint": "fingerprint.json", "model": "marked"}, "tables": [1, 4, 5]}
    tables |= {"schemes": ["forgetmark"], "ratios": [0.9, 0.5], "finetune_steps": [2]}
    # Nor can it learn a baseline's English reply. test_baselines.py marks a model that can.
    monkeypatch.setattr(objectives, "_is_learned", lambda _: True)
    defaults = workshop | {"construct": {}}
    printed = run_page(tmp_path / "page.md", talker, defaults, monkeypatch, {"tables.yaml": tables})
    assert re.search(r"^0 of \d+ cells of negative controls match", printed["grid grid.yaml"], re.MULTILINE)
    assert "Table 5" in printed["tables tables.yaml"]
    assert_nowhere([Path("fingerprint.json"), Path("if-sft.json")], tmp_path.glob("*/**/*"), *printed.values())


def test_the_guide_for_auditors(talker, workshop, monkeypatch, capsys):
    random = np.random.default_rng(0)
    arrays = {"scores": random.normal(size=(8, 100, 2)), "forget": random.random((8, 100)) < 0.5}
    smaller = {"audit.yaml": {"shadows": 4, "finetune": {"epochs": 1}}}
    printed = run_page("docs/auditors.md", talker, workshop, monkeypatch, smaller, frame="scores.csv", **arrays)
    assert "aligned" in printed["audit run"]
    assert "Verdict: " in printed["audit releases"]
    assert "002-" in printed["cascade cascade.yaml"]


def assert_nowhere(fingerprints, paths, *logs):
    public = b"\0".join([*(path.read_bytes() for path in paths if path.is_file()), *map(str.encode, logs)])
    secrets = {text for path in fingerprints for pair in fm.load_fingerprint(path).pairs for text in pair}
    assert len(public) > 10**5
    assert [text for text in secrets if text.encode() in public] == []


def test_every_command_is_listed():
    listed = re.findall(r"^\| `([a-z ]+)` \|", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    commands = {*main.commands, *(f"audit {name}" for name in main.commands["audit"].commands)} - {"audit"}
    assert set(listed) == commands


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
