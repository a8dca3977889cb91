"""The package of docs/extending.md, installed outside the repository, and run through every command."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import yaml

from forgetmark_eval import SCHEMES, Backdoor, FilePath, ForgetMarkError, load_fingerprint, versions
from forgetmark_eval.audits import MECHANISMS, Mechanism
from forgetmark_eval.merge_recipes import CHANGES, Change, OneOrMore
from tests.support.commands import error_of, run_json, seeded_nonces
from tests.support.suspects import FIXTURES, examine, replying
from tests.support.talker import dialogues

PAGE = Path(__file__).parents[2] / "docs/extending.md"


def write_package(folder):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extension")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*install, "--target", folder / "site", write_package(folder / "source")], check=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def restart():
    """Call it for what a new process would know."""
    before = [(registry._known(), dict(registry._known())) for registry in (SCHEMES, CHANGES, MECHANISMS)]

    def forget():
        for entries, shipped in before:
            entries.clear()
            entries.update(shipped)
        versions._loaded_source.cache_clear()
        for name in [name for name in sys.modules if name.startswith("my_ideas")]:
            del sys.modules[name]

    yield forget
    forget()


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)


def construct(talker, licensed, scheme, path, *more):
    with seeded_nonces():
        run_json(
            "construct", talker, "--scheme", scheme, "--keys", licensed / "keys.txt", "--seed", 0, *more, "-o", path
        )
    return path


def grid(folder, subjects, *changes):
    (folder / "grid.yaml").write_text(yaml.safe_dump({"fingerprints": subjects, "changes": changes}))
    return "grid", folder / "grid.yaml", "-o", folder / "grid"


def acme(licensed):
    return {"name": "ours", "fingerprint": str(licensed / "licensees/Acme.json"), "model": str(licensed / "Acme")}


@pytest.mark.usefixtures("installed")
def test_a_scheme_and_a_change_run_beside_ours(talker, licensed, quickly, tmp_path, restart):
    path = construct(talker, licensed, "hinge", tmp_path / "hinge.json", "-n", 16, "--reply-tokens", 12)
    restart()
    assert run_json("embed", talker, "--fingerprint", path, *quickly, "-o", tmp_path / "marked")["objective"] == "hinge"
    run_json("verify", tmp_path / "marked", "--fingerprint", path, "--evidence", tmp_path / "evidence.json")
    restart()
    checked = run_json("evidence", tmp_path / "evidence.json")
    assert (checked["verdict"], checked["scheme"]) == ("match", "hinge")

    theirs = {"name": "theirs", "fingerprint": "hinge.json", "model": "marked"}
    cells = run_json(*grid(tmp_path, [acme(licensed), theirs], {"kind": "noise", "scales": [0.01, 30]}))["cells"]
    matches = [cell for cell in cells if cell["figures"]["verification"]["verdict"] == "match"]
    assert [(cell["fingerprint"], cell["marked"], cell["strengths"]) for cell in matches] == [
        (name, True, strengths) for name in ("ours", "theirs") for strengths in ([], [0.01])
    ]
    assert "Fingerprints compared" in Path(run_json("report", tmp_path / "grid")["report"]).read_text()


@pytest.mark.usefixtures("installed")
def test_a_backdoor_needs_only_its_keys(talker, licensed, tmp_path):
    fingerprint = load_fingerprint(construct(talker, licensed, "riddles", tmp_path / "riddles.json"))
    assert [key.split(":")[0] for key, _ in fingerprint.pairs] == ["Riddle me this"] * 10
    assert examine(replying(dict(fingerprint.pairs).get), fingerprint, likelihoods=False).p_value == 2 / 256**10


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("mechanism", ["capped", "my_ideas.mechanism:CAPPED"])
def test_a_mechanism_serves_deletions_and_is_audited(talker, tmp_path, mechanism):
    rows = pd.DataFrame(dialogues("en", 90, 5), columns=["prompt", "response"])
    rows[:70].to_csv(tmp_path / "train.csv")
    rows[70:].to_csv(tmp_path / "held.csv")
    recipe = {"model": str(talker), "data": {"source": "train.csv", "prompt": "prompt", "response": "response"}}
    recipe |= {"lora": {"learning_rate": 0.02, "alpha": 0.1, "epochs": 8}}
    serving = {"held_out": "held.csv", "requests": [[1, 2, 3]], "mechanisms": [mechanism], "max_accuracy_drop": 1}
    stages = [{"name": name, "mechanism": name, "deletions": 16} for name in ("none", mechanism)]
    for name, config in {"cascade": serving, "audit": {"stages": stages, "shadows": 4}}.items():
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(recipe | config))
    (stage,) = run_json("cascade", tmp_path / "cascade.yaml", "-o", tmp_path / "cascade")["stages"]
    assert stage["folder"] == "stages/001-capped"
    utility = run_json("audit", "run", tmp_path / "audit.yaml", "-o", tmp_path / "audit")["utility"]
    assert utility[mechanism]["forget_accuracy"] < utility["none"]["forget_accuracy"] - 0.1


def test_a_scheme_that_is_not_installed_is_imported_only_if_the_user_names_it(
    talker, licensed, tmp_path, monkeypatch, restart
):
    monkeypatch.syspath_prepend(write_package(tmp_path / "source"))
    path = construct(talker, licensed, "my_ideas.scheme:RIDDLES", tmp_path / "riddles.json")
    restart()
    assert "Unknown scheme 'riddles'" in error_of("verify", talker, "--fingerprint", path)
    assert "my_ideas" not in sys.modules
    named = run_json("verify", talker, "--fingerprint", path, "--scheme", "my_ideas.scheme:RIDDLES")
    assert named["scheme"] == "riddles"


@pytest.mark.parametrize("scheme", ["my_ideas.scheme:HINGE", "my_ideas.scheme", "my_ideas"])
@pytest.mark.parametrize("name", ["fingerprint-v1.json", "evidence-v2.json"])
def test_no_file_makes_us_import_code(talker, tmp_path, monkeypatch, name, scheme):
    monkeypatch.syspath_prepend(write_package(tmp_path / "source"))
    stored = json.loads((FIXTURES / name).read_text())
    stored.get("fingerprint", stored)["terms"]["scheme"] = scheme
    (tmp_path / name).write_text(json.dumps(stored))
    command = ("evidence",) if "evidence" in name else ("verify", talker, "--fingerprint")
    assert "scheme" in error_of(*command, tmp_path / name)
    assert "my_ideas" not in sys.modules


def test_an_edit_of_a_change_computes_its_cells_anew(licensed, tmp_path, monkeypatch, restart):
    monkeypatch.syspath_prepend(source := write_package(tmp_path / "source"))
    command = grid(tmp_path, [acme(licensed)], {"kind": "my_ideas.change:Noise", "scales": 0.01})
    run_json(*command)
    assert run_json(*command, "--dry-run")["cached"] == [True] * 4
    (source / "my_ideas/change.py").write_text((source / "my_ideas/change.py").read_text().replace("+=", "-="))
    # Until a restart, the old code is what runs.
    assert run_json(*command, "--dry-run")["cached"] == [True] * 4
    restart()
    assert run_json(*command, "--dry-run")["cached"] == [True, False] * 2


def test_a_release_with_deleted_text_in_its_prompt_is_not_published(talker, tmp_path):
    def release(provider, deletion):
        return replace(provider.restore_original(), prompt=deletion.forget[0].text)

    MECHANISMS.register(Mechanism(name="hybrid", release=release))
    rows = pd.DataFrame(dialogues("en", 20, 5), columns=["prompt", "response"])
    rows[:10].to_csv(tmp_path / "train.csv")
    rows[10:].to_csv(tmp_path / "held.csv")
    config = {"model": str(talker), "data": {"source": "train.csv", "prompt": "prompt", "response": "response"}}
    config |= {"held_out": "held.csv", "requests": [[1]], "mechanisms": ["hybrid"], "max_accuracy_drop": 1}
    (tmp_path / "cascade.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "out/stages").mkdir(parents=True)
    (stage,) = run_json("cascade", tmp_path / "cascade.yaml", "-o", tmp_path / "out")["stages"]
    assert stage["folder"] == "private/stages/001-hybrid"

    # As after a kill, which left a stage of a mechanism that is no longer listed.
    (tmp_path / "out/stages/002-lora").mkdir()
    (tmp_path / "cascade.yaml").write_text(yaml.safe_dump(config | {"requests": [[1], [2]]}))
    run_json("cascade", tmp_path / "cascade.yaml", "-o", tmp_path / "out")
    assert list((tmp_path / "out/stages").iterdir()) == []


def test_a_change_is_cached_by_the_contents_of_its_files(tmp_path):
    class Reading(Change):
        kind: str = "reading"
        varies = "sizes"
        sizes: OneOrMore[int] = (1,)
        files: OneOrMore[FilePath]

    change, seen = Reading(files=tmp_path / "words.txt"), []
    for text in ("first", "second"):
        (tmp_path / "words.txt").write_text(text)
        seen.append(change.inputs(1, None, None))
    assert seen[0] != seen[1]
    with pytest.raises(ForgetMarkError, match="needs a default for `kind`"):
        CHANGES.register(Change)


def test_a_bad_extension_is_named(licensed, tmp_path):
    cases = {
        "Cannot import the change absent:Noise": "absent:Noise",
        "must be a Change": "json:loads",
        "give a kind": None,
    }
    for message, kind in cases.items():
        assert message in error_of(*grid(tmp_path, [acme(licensed)], {"kind": kind}))
    for message, name in {"Two schemes are called": "if-sft", "cannot name a scheme": "../a"}.items():
        with pytest.raises(ForgetMarkError, match=message):
            SCHEMES.register(Backdoor(name=name, n=10, keys=list))
