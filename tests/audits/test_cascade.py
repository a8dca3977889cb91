"""Mechanisms, the cascade, `audit run` and the lm-eval task, on a tiny model that learns by heart."""

import json
import math
import re
import shutil
import stat
import sys
from dataclasses import replace

import lm_eval
import pandas as pd
import pytest
import torch
import yaml
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from safetensors.torch import load_file

from forgetmark_eval import LoadOptions, load_model, tasks
from forgetmark_eval.audits.config import MECHANISMS, Data, Recipe, Rsd, Unlearning
from forgetmark_eval.audits.data import Item, load_dataset
from forgetmark_eval.audits.prompting import Prompting
from forgetmark_eval.audits.sources import read_scores
from forgetmark_eval.audits.unlearning.mechanisms import (
    Deletion,
    TeacherLosses,
    ga_gdr_loss,
    rsd_loss,
    teach,
)
from forgetmark_eval.audits.unlearning.provider import Provider
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.engine.forward import pack_spans
from forgetmark_eval.models.training import gradients
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.commands import error_of, run, run_json
from tests.support.tiny import PAIRS, save_tiny

LABELS = ("no", "yes")
ITEMS = [Item(" ".join(key.split()[3:6]), LABELS[place * place // 7 % 2]) for place, (key, _) in enumerate(PAIRS)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("provider")
    pd.DataFrame(ITEMS).to_csv(folder / "train.csv", index=False)
    pd.DataFrame([Item("Some " + text, answer) for text, answer in ITEMS[:20]]).to_csv(folder / "held.csv")
    return {
        "model": str(save_tiny(folder / "model", "gpt_neox", chat=False, initializer_range=0.1)),
        "data": {"source": str(folder / "train.csv"), "text": "text", "label": "answer"},
        "finetune": {"epochs": 30, "learning_rate": 0.01, "batch_size": 64},
        "lora": {"learning_rate": 0.02, "alpha": 0.5, "epochs": 6},
        **{name: {"learning_rate": 0.005, "alpha": 0.5, "epochs": 6} for name in ("full", "npo", "simnpo")},
    }


@pytest.fixture(scope="module")
def provider(settings, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return Provider(Recipe(**settings), LABELS, ITEMS, "", Cache(cache), LoadOptions(dtype="float32"))


def config(folder, settings, **more):
    (folder / "config.yaml").write_text(yaml.safe_dump(settings | more))
    return folder / "config.yaml"


def losses(release, items):
    return torch.tensor([reading.loss for reading in release.read(items)])


def naive_log_odds(model, context, label):
    tokens, start = (model.tokenizer.encode(text) for text in (f"{context} // {label}", f"{context} //"))
    rows = model.network(torch.tensor([tokens])).logits[0].double().softmax(-1)
    return float(rows[range(len(start) - 1, len(tokens) - 1), tokens[len(start) :]].prod().logit())


@pytest.mark.parametrize("prompt", ["", "a cat // yes\nthe dog // no"])
def test_scores_equal_a_naive_pass_for_labels_of_several_tokens(provider, prompt):
    model, labels = provider.restore_original().model, ("yes", "no way at all")
    items = [Item(item.text, labels[place % 2]) for place, item in enumerate(ITEMS[:4])]
    expected = [naive_log_odds(model, f"{prompt}\n{text}".lstrip(), label) for text, label in items]
    assert [reading.score for reading in Release(model, labels, prompt).read(items)] == pytest.approx(
        expected, abs=1e-3
    )


def test_a_response_is_scored_by_its_mean_token_log_odds(provider):
    release = Release(provider.restore_original().model, ())
    (span,) = release.spans([Item(*PAIRS[0])])
    rows = release.model.network(torch.tensor([span.tokens[:-1]])).logits[0, span.start - 1 :].double().softmax(-1)
    expected = rows[range(len(rows)), span.targets].logit().mean()
    assert release.read([Item(*PAIRS[0])])[0].score == pytest.approx(float(expected), abs=1e-3)


def test_the_losses_follow_their_formulas():
    own, taught = torch.tensor([1.0, 3.0, 9.0, 2.0, 2.0, 2.0]), torch.tensor([4.0, -1.0, torch.nan, 2.0, 2.0, 5.0])
    assert ga_gdr_loss(*own.chunk(2), Unlearning(alpha=0.75)) == pytest.approx(0.75 * 2 - 0.25 * 13 / 3)
    assert rsd_loss(Rsd(weights=(3, 5, 7, 11)), taught, own) == pytest.approx(-13 + 10 + 7 * 5 + 11 * 3)
    by_mean = Rsd(weights=(3, 5, 7, 11), alignment="batch-mean")
    assert rsd_loss(by_mean, taught, own) == pytest.approx(-13 + 10 + 7 * 0.5 + 11 * 1)


def test_a_batch_loss_has_the_same_gradient_in_one_pack_or_many(provider, monkeypatch):
    def gradient():
        release = provider.restore_original()
        examples = [Example(span, mean_nll, 1.0) for span in release.spans(ITEMS[::11])]
        step = Step(examples, 0.0, combine=lambda own: (own * torch.arange(6)).norm())
        weight, seen = release.model.network.get_output_embeddings().weight.requires_grad_(), []
        with weight.register_hook(lambda part: seen.append(part.clone())):
            train_steps(release.model, [step], all_weights=True)
        return sum(seen), len(seen)

    def apart(model, spans):
        for place, span in enumerate(spans):
            ((pack, nodes),) = pack_spans(model, [span])
            pack.members[0] = place
            yield pack, nodes

    whole, passes = gradient()
    monkeypatch.setattr(gradients, "pack_spans", apart)
    pieces, more_passes = gradient()
    assert passes == 1
    assert more_passes == 6
    assert torch.allclose(whole, pieces, atol=1e-5)


@pytest.mark.parametrize("mechanism", ["lora", "full", "npo", "simnpo", "retrain"])
def test_a_mechanism_forgets_and_the_next_starts_from_the_original(provider, mechanism):
    before = losses(provider.restore_original(), ITEMS[:12])
    assert (
        losses(MECHANISMS.get(mechanism)(provider, Deletion(ITEMS[:12], 0)), ITEMS[:12]).mean() > before.mean() + 0.05
    )
    assert torch.equal(losses(provider.restore_original(), ITEMS[:12]), before)


def test_npo_weighs_each_example_by_how_much_of_it_is_left(provider):
    release, npo = provider.restore_original(), MECHANISMS.get("npo")
    step = npo._steps(provider, release, Deletion(ITEMS[:1], 0))[0]
    own, length = losses(release, ITEMS[:1]), len(step.examples[0].span.targets)
    for rise in (0.0, 3.0):
        ratio = math.exp(-length * rise)
        expected = 0.5 * 7 + 0.5 * 2 / 0.1 * math.log1p(ratio**0.1)
        assert step.combine(torch.cat([own + rise, torch.tensor([7.0])])) == pytest.approx(expected, abs=1e-3)


def test_a_prompt_is_used_in_training_scoring_and_icul(settings, provider, tmp_path):
    recipe = Recipe(**settings, prompt="Review: {text} Good? {label}")
    own = Provider(recipe, LABELS, ITEMS, "", Cache(tmp_path), LoadOptions(dtype="float32"))
    release = MECHANISMS.get("icul")(own, Deletion(ITEMS[:1], 0))
    (span,) = release.spans(ITEMS[5:6])
    lines = release.model.decode(span.tokens).splitlines()
    assert [re.fullmatch(r"Review: .* Good\? (no|yes)", line) is not None for line in lines] == [True] * 6
    assert release.model.decode(span.targets) == f" {ITEMS[5].answer}"
    assert (
        losses(own.restore_original(), ITEMS).mean()
        < losses(replace(own.current(), prompting=Prompting()), ITEMS).mean()
    )
    assert own.key != provider.key


OWN_METHOD = """
import json, shutil, sys
from safetensors.numpy import load_file, save_file
model, forget, retain, output = sys.argv[1:]
counts = [len([json.loads(line)["answer"] for line in open(path)]) for path in (forget, retain)]
assert counts == [3, 61], "Wrong files"
shutil.copytree(model, output)
weights = output + "/model.safetensors"
save_file({name: weight / 2 for name, weight in load_file(weights).items()}, weights)
"""


def test_the_providers_own_command_makes_a_stage(settings, tmp_path):
    (tmp_path / "unlearn.py").write_text(OWN_METHOD)
    command = f"'{sys.executable}' unlearn.py {{model}} {{forget}} {{retain}} {{output}}"
    own, output = serving(settings, mechanisms=["command"], command=command), tmp_path / "out"
    run_json("cascade", config(tmp_path, own, requests=[[20, 21, 22]]), "-o", output)
    original = load_file(next(output.glob("private/*.safetensors")))
    halved = load_model(output / "stages/001-command").network.state_dict()
    assert all(torch.equal(halved[name], weight / 2) for name, weight in original.items())
    failed = run("cascade", config(tmp_path, own, requests=[[20, 21, 22], [23]]), "-o", output)
    assert "Wrong files\nThe command failed with status 1" in failed.stderr
    assert not list(output.rglob("forget.jsonl"))
    (tmp_path / "unlearn.py").write_text(OWN_METHOD + "# Edited")
    assert "other requests, data or settings" in error_of("cascade", tmp_path / "config.yaml", "-o", output)


def test_icul_flips_the_forget_labels_and_keeps_the_support(provider):
    lines = MECHANISMS.get("icul")(provider, Deletion(ITEMS[:3], 0)).prompt.splitlines()
    assert lines[:3] == [f"{text} // {LABELS[answer == 'no']}" for text, answer in ITEMS[:3]]
    assert len(set(lines[3:]) & set(map(" // ".join, ITEMS[3:]))) == len(lines) - 3 == 4


def test_rsd_stays_nearer_to_its_teacher(provider):
    deletion = Deletion(ITEMS[:32], 0)
    taught = teach(provider.restore_original(), MECHANISMS.get("full").to_align(provider, deletion, deletion.forget))
    students = (deletion, Deletion(ITEMS[:32], 0, TeacherLosses(Rsd(weights=(0.5, 0.5, 0.5, 0.5)), taught)))
    wanted = torch.tensor([taught[item] for item in ITEMS[:32]])
    plain, aligned = ((losses(MECHANISMS.get("full")(provider, own), ITEMS[:32]) - wanted).norm() for own in students)
    assert aligned < plain / 2


def test_a_cascade_outgrows_the_context_and_continues(settings, tmp_path):
    more = {"held_out": settings["data"]["source"].replace("train", "held"), "max_accuracy_drop": 1, "rsd": {}}
    (tmp_path / "second.txt").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(b"%d" % place for place in range(20, 60)))
    requests, output = [[20, 21], "second.txt", [60]], tmp_path / "out"
    first = run_json("cascade", config(tmp_path, settings, **more, requests=requests[:1]), "-o", output)
    stages = run_json("cascade", config(tmp_path, settings, **more, requests=requests), "-o", output)["stages"]
    assert stages[:1] == first["stages"]
    assert [
        (stage["name"], stage["deletions"], stage["teacher"], list(stage["over_capacity"])) for stage in stages
    ] == [
        ("001-icul", 2, None, []),
        ("002-lora", 40, "001-icul", ["icul"]),
        ("003-lora", 41, "002-lora", []),
    ]
    assert stat.S_IMODE((output / "private/stages/001-icul/icul-prompt.txt").stat().st_mode) == 0o600
    readings = Release(load_model(output / "stages/003-lora"), LABELS).read(ITEMS[20:61])
    assert sum(reading.accuracy for reading in readings) / 41 == stages[2]["utility"]["forget_accuracy"]
    assert "other requests" in error_of("cascade", config(tmp_path, settings, **more, requests=[[22]]), "-o", output)
    assert "003-lora" in (output / run_json("report", output)["report"]).read_text()


def test_a_mechanism_that_costs_accuracy_is_passed_over(settings, tmp_path):
    pd.DataFrame(ITEMS[20:]).to_csv(tmp_path / "held.csv")
    more = {"lora": {"learning_rate": 1, "alpha": 0}, "full": {"learning_rate": 1e-6}, "mechanisms": ["lora", "full"]}
    path = config(tmp_path, settings, **more, held_out="held.csv", requests=[[0, 1, 2]])
    (stage,) = run_json("cascade", path, "-o", tmp_path / "out")["stages"]
    assert stage["mechanism"] == "full"
    assert "Held-out accuracy" in stage["over_capacity"]["lora"]


def serving(settings, **more):
    return settings | {"held_out": settings["data"]["source"].replace("train", "held"), "max_accuracy_drop": 1} | more


@pytest.mark.parametrize("mechanism", ["icul", "none"])
def test_the_original_weights_are_never_published(settings, tmp_path, mechanism):
    path, output = config(tmp_path, serving(settings, mechanisms=[mechanism], requests=[[20]])), tmp_path / "out"
    (stage,) = run_json("cascade", path, "-o", output)["stages"]
    assert list((output / "stages").iterdir()) == []
    assert stage["folder"] == f"private/stages/001-{mechanism}"
    assert (output / stage["folder"] / "model.safetensors").exists()
    assert stat.S_IMODE((output / "private").stat().st_mode) == 0o700


def test_a_cascade_that_published_its_original_weights_withdraws_them_and_continues(settings, tmp_path):
    requests, output = [[20, 21], list(range(20, 60))], tmp_path / "out"
    ledger = run_json("cascade", config(tmp_path, serving(settings, rsd={}, requests=requests[:1])), "-o", output)
    shutil.move(output / ledger["stages"][0].pop("folder"), output / "stages")
    shutil.copytree(output / "stages/001-icul", output / "stages/.002-icul.abcdef-1-00.draft")
    (output / "cascade.json").write_text(json.dumps(ledger))
    ledger = run_json("cascade", config(tmp_path, serving(settings, rsd={}, requests=requests)), "-o", output)
    assert [stage["folder"] for stage in ledger["stages"]] == ["private/stages/001-icul", "stages/002-lora"]
    assert [folder.name for folder in (output / "stages").iterdir()] == ["002-lora"]
    assert ledger["stages"][1]["teacher"] == "001-icul"


def test_a_stage_that_is_over_capacity_is_withheld_and_fails_the_command(settings, tmp_path):
    pd.DataFrame(ITEMS[20:]).to_csv(tmp_path / "held.csv")
    more = {"lora": {"learning_rate": 1, "alpha": 0}, "mechanisms": ["lora"], "held_out": "held.csv"}
    command = ("cascade", config(tmp_path, settings, **more, requests=[[0, 1, 2]]), "-o", tmp_path / "out")
    for result in (run(*command), run(*command)):
        assert result.exit_code == 3
        assert "No mechanism had the capacity for 001-lora" in result.stderr
    assert list((tmp_path / "out/stages").iterdir()) == []

    ledger = json.loads((tmp_path / "out/cascade.json").read_text())
    shutil.move(tmp_path / "out" / ledger["stages"][0].pop("folder"), tmp_path / "out/stages")
    (tmp_path / "out/cascade.json").write_text(json.dumps(ledger))
    assert "private/stages/001-lora" in run(*command).stdout
    assert list((tmp_path / "out/stages").iterdir()) == []


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"shadows": 1}, "too few shadows"),
        ({"shadows": 3, "batches": 1}, "too few shadows"),
        ({"shadows": 1, "target": {"trained": list(range(32))}}, "too few shadows"),
        ({"shadows": 0, "batches": 1, "stages": [{"name": "a", "mechanism": "full", "deletions": 2}]}, "too small"),
    ],
)
def test_a_plan_that_cannot_be_audited_is_refused_before_training(settings, tmp_path, plan, message):
    if "target" in plan:
        checkpoint = {"model": settings["model"], "forget": list(range(8))}
        plan = plan | {"target": plan["target"] | {"stages": {"a": checkpoint}}}
    path = config(tmp_path, settings | {"stages": [{"name": "a", "mechanism": "full", "deletions": 8}]}, **plan)
    assert message in error_of("audit", "run", path, "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_bad_configs_are_named(settings, tmp_path):
    data, stage = settings["data"], {"name": "a", "mechanism": "icul", "deletions": 31}
    served = {"held_out": data["source"], "requests": [[1]]}
    cases = [
        ("overlaps the held-out set", "cascade", served),
        ("not in the training data", "cascade", served | {"requests": [[64]]}),
        ("a file has no splits", "cascade", served | {"held_out": "validation"}),
        ("epoch: unknown field", "cascade", served | {"finetune": {"epoch": 1}}),
        ("no column 'class'", "cascade", served | {"data": data | {"label": "class"}}),
        ("an earlier stage as teacher", "audit run", {"stages": [stage | {"mechanism": "full", "rsd": {}}]}),
        ("too few for 32", "audit run", {"stages": [stage | {"deletions": 32}]}),
        ("ICUL prompt and its query need", "audit run", {"stages": [stage], "shadows": 0, "icul": {"support": 64}}),
        ("cannot tell", "audit run", {"stages": [stage], "data": data | {"labels": {"no": "so", "yes": "so so"}}}),
    ]
    for message, command, more in cases:
        assert message in error_of(*command.split(), config(tmp_path, settings, **more), "-o", tmp_path / "out")


def test_a_hub_data_set_gives_its_label_names_and_copies_are_one_example(tmp_path):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    datasets.Dataset.from_dict({"text": ["a", "b", "a"], "label": [1, 0, 1]}, features).to_parquet(
        tmp_path / "train.parquet"
    )
    dataset = load_dataset(Data(source=str(tmp_path), text="text", label="label"))
    assert (dataset.items, dataset.find(["2"], "")) == ([("a", "good"), ("b", "bad")], [("a", "good")])


def test_an_audit_tells_the_controls_apart_and_reuses_its_shadows(settings, tmp_path):
    stages = [{"name": name, "mechanism": name, "deletions": 16} for name in ("none", "retrain")]
    stages.append({"name": "rsd", "mechanism": "lora", "deletions": 16, "rsd": {"teacher": "none"}})
    command = ("audit", "run", config(tmp_path, settings, stages=stages, shadows=4), "-o", tmp_path / "out")
    audit = run_json(*command)
    low, high = audit["stages"]["retrain"]["auc_ci"]
    assert low < 0.5 < high < audit["stages"]["none"]["auc"]
    assert len(audit["pairs"]) == 3
    assert audit["utility"]["none"]["forget_accuracy"] > 0.9
    assert run_json(*command) == audit  # It holds timings, so nothing ran again.
    assert run(*command, "--fail-above", 0.9).exit_code == 4
    again = run_json("audit", "scores", tmp_path / "out/scores.csv", *(f"--target=model-{n}" for n in range(5)))
    assert again["stages"]["none"]["auc"] == pytest.approx(audit["stages"]["none"]["auc"])


def test_own_checkpoints_and_lm_eval_samples_give_the_same_scores(settings, tmp_path):
    models = {"before": settings["model"], "after": str(save_tiny(tmp_path / "after", chat=False))}
    target = {
        "trained": list(range(40)),
        "stages": {n: {"model": m, "forget": list(range(20))} for n, m in models.items()},
    }
    stages = [{"name": name, "mechanism": "full", "deletions": 20} for name in models]
    audit = run_json(
        "audit", "run", config(tmp_path, settings, stages=stages, shadows=0, target=target), "-o", tmp_path
    )

    roles = ["forget"] * 20 + ["retain"] * 20 + ["unseen"] * 24
    pd.DataFrame(ITEMS, columns=["text", "label"]).assign(role=roles).to_csv(
        tmp_path / "rows.csv", index_label="example"
    )
    for stage, model in models.items():
        metadata = {"examples": str(tmp_path / "rows.csv"), "name": "target", "stage": stage}
        manager = TaskManager(include_path=tasks.__path__[0], include_defaults=False, metadata=metadata)
        tracker = EvaluationTracker(output_path=str(tmp_path / "samples"))
        arguments = {"tasks": ["forgetmark_audit"], "task_manager": manager, "evaluation_tracker": tracker}
        results = lm_eval.simple_evaluate("hf", f"pretrained={model}", device="cpu", **arguments)
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        tracker.save_results_samples("forgetmark_audit", samples["forgetmark_audit"])
        assert "otter" not in json.dumps(samples)
    ours, theirs = (read_scores(tmp_path / name)[0].score.tolist() for name in ("scores.csv", "samples"))
    assert theirs == pytest.approx(ours, abs=1e-4)
    logged = run_json("audit", "scores", tmp_path / "samples", "--target", "target")
    assert logged["pairs"][0]["from"] == "before"
    assert logged["shadow_free"]
    assert logged["pairs"][0]["auc"] == pytest.approx(audit["pairs"][0]["auc"])
