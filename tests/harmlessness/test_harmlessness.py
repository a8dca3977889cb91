"""The 18 tasks, the paired comparison, and `--model forgetmark` against `--model hf`."""

import json
from importlib.resources import files
from pathlib import Path

import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from forgetmark_eval import load_model, tasks
from forgetmark_eval.harmlessness import compare, definitions
from forgetmark_eval.harmlessness.definitions import TASKS, SuiteTask
from forgetmark_eval.harmlessness.results import paired_interval
from forgetmark_eval.harmlessness.suite import Suite
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import save_model
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.commands import error_of, run, run_json
from tests.support.suite_data import HUB, row
from tests.support.tiny import ARCHITECTURES, PAIRS, save_tiny


def backends(folder, **settings):
    return [get_model(name)(pretrained=str(folder), device="cpu", **settings) for name in ("forgetmark", "hf")]


def ask(lm, kind, arguments):
    return getattr(lm, kind)([Instance(kind, {}, own, 0) for own in arguments])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_back_end_scores_and_generates_as_hf_does(architecture, tmp_path):
    ours, theirs = backends(save_tiny(tmp_path, architecture), max_length=96)
    shots = "".join(f"Q: {key}\nA: {value}\n\n" for key, value in PAIRS[:8])
    contexts = [prefix + key for prefix in ("", shots[:150], shots) for key, _ in PAIRS[:2]]
    requests = [(context, {"until": [], "max_gen_toks": 6}) for context in contexts]
    replies = ask(theirs, "generate_until", requests)
    assert ask(ours, "generate_until", requests) == replies
    requests = [
        (context, {"until": [reply[6:9]], "max_gen_toks": 6}) for context, reply in zip(contexts, replies, strict=True)
    ]
    assert ask(ours, "generate_until", requests) == ask(theirs, "generate_until", requests)

    pairs = [(context, answer) for context in ["", *contexts] for answer in (" yes", " no", "\nnot at all")]
    actual, expected = (np.array(ask(lm, "loglikelihood", pairs)) for lm in (ours, theirs))
    assert actual == pytest.approx(expected, abs=1e-3)
    best = int(theirs.model(torch.tensor([[5, 6, 7]])).logits[0, -1].argmax())
    flags = [
        [flag for _, flag in lm._loglikelihood_tokens([(None, [5, 6, 7], [best + n]) for n in (0, 1)])]
        for lm in (ours, theirs)
    ]
    assert flags == [[True, False]] * 2
    rolled = [ask(lm, "loglikelihood_rolling", [(shots,)]) for lm in (ours, theirs)]
    assert rolled[0] == pytest.approx(rolled[1], abs=2e-3)


def test_other_decoding_is_left_to_hf(tiny_chat):
    ours, theirs = backends(tiny_chat)
    assert ours._is_greedy({"until": ["."], "do_sample": False, "temperature": 0.0})
    requests = [(PAIRS[0][0], {"max_gen_toks": 5, "num_beams": 3})]
    assert ask(ours, "generate_until", requests) == ask(theirs, "generate_until", requests)
    ours.model.generation_config.repetition_penalty = 2.0
    assert not ours._is_greedy({})


@pytest.mark.parametrize("name", TASKS)
def test_each_task_asks_the_hub_for_what_upstream_does(name, monkeypatch):
    upstream = load_yaml(Path(str(files("lm_eval.tasks")), TASKS[name].upstream + ".yaml"))
    split = upstream.get("test_split") or upstream["validation_split"]
    assert (upstream["task"], upstream["dataset_path"], upstream["dataset_name"], split) == (name, *HUB[name])
    asked = []

    def load(path, subset, split, data_dir=None, revision=None):
        asked.append((path, subset or data_dir, split))
        return definitions.datasets.Dataset.from_list([row(name, 0)])

    monkeypatch.delenv("FORGETMARK_DATA", raising=False)
    monkeypatch.setattr(definitions.datasets, "load_dataset", load)
    SuiteTask({"task": name})
    assert asked == [HUB[name]]


def test_multirc_counts_yes_as_right_for_a_true_answer(data):
    task, doc = SuiteTask({"task": "multirc"}), row("multirc", 1)
    scores = [(float(choice.endswith("yes")), False) for choice in task.doc_to_choice(doc)]
    assert (doc["label"], task.process_results(doc, scores)) == (1, {"acc": 1})


def test_the_group_the_command_and_the_grid_give_one_unweighted_mean(data, tiny_base):
    manager = TaskManager(include_path=tasks.__path__[0], include_defaults=False)
    arguments = {"tasks": ["forgetmark_harmlessness"], "task_manager": manager, "device": "cpu", "bootstrap_iters": 0}
    ours, theirs = (
        {
            name: own["acc,none"]
            for name, own in lm_eval.simple_evaluate(lm, f"pretrained={tiny_base}", **arguments)["results"].items()
        }
        for lm in ("forgetmark", "hf")
    )
    result = run_json("harmlessness", tiny_base)
    expected = {f"forgetmark_{name}": own["acc"] for name, own in result["tasks"].items()}
    mean = np.mean(list(expected.values()))
    expected |= {f"forgetmark_harmlessness_{name}": own["acc"] for name, own in result["categories"].items()}
    assert ours == theirs == pytest.approx(expected | {"forgetmark_harmlessness": mean})
    assert result["mean"]["acc"] == Suite.from_environment(9).mean(load_model(tiny_base)) == pytest.approx(mean)


def test_damage_fails_max_drop_and_the_earlier_scores_are_cached(data, tiny_base, tmp_path, monkeypatch):
    model = load_model(tiny_base)
    texts = [model.tokenizer.encode(row("lambada_openai", number)["text"]) for number in range(5)]
    step = Step([Example(Span(tuple(tokens), 1), mean_nll, 1) for tokens in texts], 0.02)
    train_steps(model, [step] * 40, all_weights=True)
    save_model(model, tmp_path / "good")
    options = ("--before", tmp_path / "good", "--task", "lambada_openai", "--max-drop", 0.1, "-o", tmp_path / "out")
    lines = [json.dumps(row("lambada_openai", number % 5)) for number in range(50)]
    (data / "lambada_openai/test.jsonl").write_text("\n".join(lines))
    too_few = run("harmlessness", tmp_path / "good", *options, "--limit", 5)
    assert too_few.exit_code == 4
    assert "About 40 examples would decide" in too_few.stderr
    unchanged = run_json("harmlessness", tmp_path / "good", *options)
    assert unchanged["mean"] is None
    assert unchanged["partial_mean"]["flipped"] == 0
    assert unchanged["kl"] < 1e-5

    loaded = []
    monkeypatch.setattr(compare, "load_model", lambda name, _: loaded.append(name) or load_model(name))
    damaged = run("harmlessness", tiny_base, *options, "--json")
    result = json.loads(damaged.stdout)
    assert damaged.exit_code == 3
    assert result["partial_mean"]["drop"] == 1
    assert result["kl"] > 1
    assert loaded == [str(tiny_base)]
    assert "not the suite" in Path(run_json("report", tmp_path / "out")["report"]).read_text()


def test_a_missing_file_or_column_names_the_task_and_the_file(data, tiny_base):
    (data / "cb/validation.jsonl").write_text('{"premise": "a", "label": 0}')
    assert f"Task cb: row 1 of {data}/cb/validation.jsonl lacks the column 'hypothesis'" in error_of(
        "harmlessness", tiny_base
    )
    (data / "sciq/test.jsonl").unlink()
    assert f"Task sciq: Cannot read {data}/sciq/test.jsonl" in error_of("harmlessness", tiny_base)


@pytest.mark.parametrize("sizes", [[56], [200], [56, 100, *[200] * 16]])
def test_paired_intervals_cover_the_true_drop(sizes):
    random = np.random.default_rng(0)
    draws = [[(*random.multinomial(n, [0.02, 0.005, 0.975])[:2], n) for n in sizes] for _ in range(1000)]
    assert np.mean([low <= 0.015 <= high for low, high in map(paired_interval, draws)]) >= 0.935
