"""The grid on tiny models, with real mergekit, torchao and Dask."""

import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from distributed import LocalCluster

from forgetmark_eval import LoadOptions, load_model, verify
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.merge_recipes import merging
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.merge_recipes.changes.weights import Prune, Quantize
from forgetmark_eval.merge_recipes.recipes import expand
from forgetmark_eval.models.prompts import encode_pairs
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora, save_model
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.commands import error_of, run, run_json
from tests.support.small import save_small
from tests.support.tiny import PAIRS, fingerprint_for, save_tiny

LOAD = LoadOptions(dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def models(tiny_chat, fingerprint, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("grid"), load_model(tiny_chat)
    examples = [
        Example(span, mean_nll, sign)
        for marked, sign in ((True, -1), (False, 1))
        for span in encode_pairs(model.tokenizer, fingerprint.template, fingerprint.half(marked=marked))
    ]
    adapted = add_lora(model, rank=16, seed=0)
    train_steps(model, [Step(examples, 0.01)] * 70)
    adapted.save_pretrained(folder / "adapter")
    adapted.merge_and_unload()
    save_model(model, folder / "marked")
    donor = load_model(tiny_chat)
    torch.manual_seed(0)
    for weight in donor.network.parameters():
        weight.add_(0.01 * torch.randn_like(weight)).copy_(weight.bfloat16())
    save_model(donor, folder / "donor")
    return {"marked": str(folder / "marked"), "donor": str(folder / "donor"), "base": str(tiny_chat)}


@pytest.fixture
def config(models, fingerprint_file, tmp_path):
    def write(*changes, model=models["marked"], **settings):
        subject = {"name": "mine", "fingerprint": str(fingerprint_file), "model": str(model)}
        (tmp_path / "grid.yaml").write_text(yaml.safe_dump({"fingerprints": [subject], "changes": changes} | settings))
        return "grid", tmp_path / "grid.yaml", "-o", tmp_path / "out"

    return write


def merge(models, method, *ratios, **more):
    return {"kind": "merge", "method": method, "donor": models["donor"], "ratios": ratios} | more


def in_memory(models, method, ratio, seed=0):
    model = load_model(models["marked"])
    plan = merging.as_scalar(expand(method, **models, ratio=ratio))
    merging.merge_in_memory(plan, model, {name: name for name in models.values()}, LOAD, seed)
    return model.network.state_dict()


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def p_values(result):
    return [cell["figures"]["verification"]["p_value"] for cell in result["cells"]]


@pytest.mark.parametrize("method", ["task", "ties", "linear", "slerp"])
def test_merges_in_memory_equal_mergekits_own(models, method, tmp_path):
    expected = merging.merge_on_disk(expand(method, **models, ratio=0.3), tmp_path, LOAD, 0).network.state_dict()
    assert not same(in_memory(models, method, 0.8), expected)
    assert same(in_memory(models, method, 0.3), expected)


@pytest.mark.parametrize("method", ["dare_task", "dare_ties"])
def test_dare_is_sparse_and_repeats_for_a_seed(models, method):
    first, again, other = (in_memory(models, method, 0.5, seed) for seed in (0, 0, 1))
    assert same(first, again)
    assert not same(first, other)
    unchanged = first["lm_head.weight"] == load_model(models["base"]).network.lm_head.weight
    assert unchanged.float().mean() == pytest.approx(0.6, abs=0.02)


def test_a_saved_recipe_runs_in_mergekit_yaml_and_verify_agrees(models, config, fingerprint, tmp_path):
    cell = run_json(*config(merge(models, "ties", 0.6), negative_control=False))["cells"][1]
    command = [Path(sys.executable).with_name("mergekit-yaml"), tmp_path / "out" / cell["recipe"], tmp_path / "merged"]
    subprocess.run(command, check=True, capture_output=True)
    assert same(load_model(tmp_path / "merged").network.state_dict(), in_memory(models, "ties", 0.6))
    assert cell["figures"]["verification"].items() <= verify(tmp_path / "merged", fingerprint).model_dump().items()


def test_every_kind_of_change_runs_and_the_control_never_matches(models, config, fingerprint, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": "Say hello.", "response": "Hello there."}))
    (tmp_path / "chat.jinja").write_text("User: {{ messages[-1].content }}\nBot:")
    changes = [
        merge(models, "linear", 0.5, 0.9, then={"kind": "quantize", "bits": 8}),
        {"kind": "finetune", "method": "full", "data": "chat.jsonl", "steps": [1, 3]},
        {"kind": "prune", "shares": [0.2, 0.99]},
        {"kind": "temperature", "values": 1},
        {"kind": "system_prompt", "texts": "=<b>Be brief."},
        {"kind": "template", "templates": ["none", "chat.jinja"]},
    ]
    result = run_json(*config(*changes))
    figures = {(c["marked"], c["change"], *c["strengths"]): c["figures"] for c in result["cells"]}
    verdicts = {place: own["verification"]["verdict"] for place, own in figures.items()}
    assert (len(verdicts), [p for p, verdict in verdicts.items() if verdict == "match" and not p[0]]) == (22, [])
    assert verdicts[True, "unchanged"] == verdicts[True, "merge linear + quantize", 0.9, 8] == "match"
    assert verdicts[True, "prune", 0.99] != "match"
    assert (
        len(
            {figures[True, *place]["utility"] for place in [("unchanged",), ("finetune full", 1), ("finetune full", 3)]}
        )
        == 3
    )
    page = Path(run_json("report", tmp_path / "out")["report"]).read_text()
    assert "<b>" not in page
    assert "'=<b>Be" in (tmp_path / "out/report/grid-cells.csv").read_text()
    written = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))
    assert not [text for pair in PAIRS for text in pair if text.encode() in written]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_checking_a_step_does_not_disturb_the_run(config, tmp_path, method):
    (tmp_path / "chat.jsonl").write_text(
        "\n".join(json.dumps({"prompt": "Hi", "response": f"It is {n}."}) for n in range(9))
    )
    tuning = {"kind": "finetune", "method": method, "data": "chat.jsonl", "then": {"kind": "prune", "shares": 0.5}}
    settings = {"access": "likelihoods", "negative_control": False}
    both, last = (run_json(*config(tuning | {"steps": steps}, **settings))["cells"] for steps in ([2, 4], [4]))
    assert both[2] == last[1] != both[1]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_quantising_and_pruning_change_the_inner_weights(architecture, tmp_path):
    model = load_model(save_tiny(tmp_path, architecture))
    weight = next(w for name, w in model.network.named_parameters() if "mlp" in name and w.ndim == 2)
    before, head = weight.clone(), model.network.lm_head.weight.clone()
    Quantize().apply(Served(model, None, 0), 4)
    group = (weight.T if architecture == "gpt2" else weight)[0, :32]
    assert len(group.unique()) <= 16
    assert (weight - before).std() < 0.15 * before.std()
    Prune(shares=0.5).apply(Served(model, None, 0), 0.5)
    assert (weight == 0).float().mean() == 0.5
    assert torch.equal(model.network.lm_head.weight, head)


def test_adapters_and_gradients_merge_from_disk_as_in_memory(models, config, tmp_path):
    text = (Path(merging.__file__).with_name("linear.yaml")).read_text()
    (tmp_path / "own.yaml").write_text(text.replace(": ${weight}", ': ["${weight}", "${weight}"]'))
    changes = merge(models, "linear", 0.2), merge(models, "own.yaml", 0.2)
    adapter = Path(models["marked"]).with_name("adapter")
    result = run_json(*config(*changes, model=adapter, access="likelihoods", negative_control=False))
    memory, disk = (cell["figures"]["utility"] for cell in result["cells"][1:])
    assert (memory, list((tmp_path / "out/scratch/merges").iterdir())) == (pytest.approx(disk, rel=1e-3), [])


def test_cells_are_cached_by_content_and_a_failed_one_is_retried(models, config, tmp_path, monkeypatch):
    changes = {"kind": "prune", "shares": 0.1}, {"kind": "temperature", "values": 1}
    copy = shutil.copytree(models["marked"], tmp_path / "copy")
    with monkeypatch.context() as patch:
        patch.setattr(Prune, "apply", lambda *_: 1 / 0)
        failed = run(*config(*changes, access="likelihoods"), "--json")
    errors = [cell["error"] for cell in json.loads(failed.stdout)["cells"]]
    assert (failed.exit_code, errors) == (1, [None, "ZeroDivisionError: division by zero", None] * 2)
    command = (*config(*changes, model=copy, access="likelihoods"), "--dry-run")
    assert run_json(*command)["cached"] == [True, False, True] * 2
    shutil.copy(Path(models["donor"], "model.safetensors"), copy)
    assert run_json(*command)["cached"] == [False, False, False, True, False, True]


def test_dask_finishes_the_grid_when_a_worker_is_killed(models, config, tmp_path):
    command = config(
        merge(models, "task", *[n / 10 for n in range(1, 10)]), access="likelihoods", negative_control=False
    )
    killed = []

    def kill_a_busy_worker():
        while not list((tmp_path / "out").glob("cache/*.json")):
            time.sleep(0.01)
        busy = next(worker for worker in cluster.scheduler.workers.values() if worker.processing)
        killed.append(busy.address)
        psutil.Process(cluster.workers[busy.name].pid).kill()

    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as cluster:
        threading.Thread(target=kill_a_busy_worker, daemon=True).start()
        spread = run_json(*command, "--scheduler", cluster.scheduler_address)
        assert killed[0] not in cluster.scheduler.workers
    shutil.rmtree(tmp_path / "out")
    assert p_values(spread) == pytest.approx(p_values(run_json(*command)), rel=0.5)


def test_bad_grids_are_refused_before_any_work(models, config, tmp_path):
    wide = save_tiny(tmp_path / "wide", intermediate_size=128)
    other = load_model(models["donor"])
    other.tokenizer = load_model(save_small(tmp_path / "small")).tokenizer
    save_model(other, tmp_path / "other")
    (tmp_path / "ties").mkdir()
    (tmp_path / "fixed.yaml").write_text("merge_method: passthrough\nmodels:\n  - model: ${marked}\n")
    cases = {
        "ratio: unknown field": merge(models, "task", 0.5, ratio=1),
        "Unknown change 'distil'": {"kind": "distil"},
        "Unknown merge method tie": merge(models, "tie", 0.5),
        "less than or equal to 1": merge(models, "task", 1.5),
        "differ in the shape of": merge(models, "task", 0.5, donor=str(wide)),
        "different vocabularies": merge(models, "task", 0.5, donor="other"),
        "merge ties would be the same model": merge(models, "ties", 0.2, 0.5, donor=models["base"]),
        "fixed.yaml would be the same model": merge(models, "fixed.yaml", 0.2, 0.5),
        "must come first": {"kind": "prune", "shares": 0.1, "then": merge(models, "task", 0.5)},
        "Cannot read": {"kind": "finetune", "method": "full", "data": "absent.jsonl", "steps": 1},
    }
    for message, change in cases.items():
        assert message in error_of(*config(change))
    assert not (tmp_path / "out").exists()


def test_a_control_that_is_its_own_base_is_merged_once(models, config, tmp_path):
    run_json(*config(merge(models, "ties", 0.2, 0.5, 0.8), access="likelihoods"))
    assert len(list(tmp_path.glob("out/cache/*.json"))) == 4 + 2


def test_a_target_whose_weights_changed_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_fingerprint(fingerprint_for(save_tiny(tmp_path / "target"), PAIRS[:2]), tmp_path / "fingerprint.json")
    save_tiny(tmp_path / "target", seed=1)
    subject = {"name": "mine", "fingerprint": "fingerprint.json", "model": "target"}
    (tmp_path / "grid.yaml").write_text(yaml.safe_dump({"fingerprints": [subject], "changes": [{"kind": "quantize"}]}))
    assert "target's weights" in error_of("grid", tmp_path / "grid.yaml", "-o", tmp_path / "out")
