"""A grid changes the whole model: every expert, and everything that a donor brings."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from forgetmark_eval import ForgetMarkError, load_model
from forgetmark_eval.merge_recipes import GridConfig, run_grid
from forgetmark_eval.merge_recipes.changes.served import Served
from forgetmark_eval.merge_recipes.changes.weights import Prune, Quantize
from forgetmark_eval.merge_recipes.grid import cells
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora, save_model
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.small import MIXTURES, logits_of, save_adapter, save_small
from tests.support.tiny import PAIRS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def experts_of(model):
    """Each stack as (experts, outputs, inputs)."""
    stacks = [weight for weight in model.network.parameters() if weight.ndim == 3]
    assert len(stacks) == 4
    return [stack.mT if model.config.model_type in ("gpt_oss", "llama4_text") else stack for stack in stacks]


@pytest.mark.parametrize("architecture", MIXTURES)
def test_each_expert_is_quantised_along_its_inputs(tmp_path, architecture):
    model = load_model(save_small(tmp_path, architecture))
    before = [stack.clone() for stack in experts_of(model)]
    Quantize().apply(Served(model, None, 0), 4)
    for stack, original in zip(experts_of(model), before, strict=True):
        assert max(len(group.unique()) for group in stack.reshape(-1, 32)) <= 16
        assert (stack - original).std() < 0.15 * original.std()


@pytest.mark.parametrize("architecture", MIXTURES)
def test_each_expert_is_pruned(tmp_path, architecture):
    model = load_model(save_small(tmp_path, architecture))
    Prune(shares=0.5).apply(Served(model, None, 0), 0.5)
    assert {float((matrix == 0).float().mean()) for stack in experts_of(model) for matrix in stack} == {0.5}


@pytest.mark.parametrize("architecture", MIXTURES)
def test_lora_trains_the_experts(tmp_path, architecture):
    model = load_model(save_small(tmp_path / "base", architecture))
    before, adapted = [stack.clone() for stack in experts_of(model)], add_lora(model, rank=2, seed=0)
    examples = [Example(Span(tuple(range(5, 45)), 1), mean_nll, 1)]
    train_steps(model, [Step(examples, 0.01), Step(examples, 0.01, adapter_strength=0.5)])
    expected = logits_of(model.network)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = load_model(tmp_path / "adapter")
    assert not any(map(torch.equal, experts_of(merged), before, strict=True))
    torch.testing.assert_close(logits_of(merged.network), expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("donors")
    for seed, name in enumerate(("target", "marked", "untied")):
        save_small(folder / name, tied=name != "untied", seed=seed)
    (folder / "pairs.json").write_text(json.dumps([{"key": key, "value": value} for key, value in PAIRS[:2]]))
    save_adapter(folder / "target", folder / "adapted head", target_modules=["lm_head"])
    save_adapter(folder / "target", folder / "saved head", modules_to_save=["lm_head"])
    save_adapter(folder / "target", folder / "adapter with a token", added=["<pad>"])
    save_adapter(folder / "target", folder / "deeper", layer_replication=[[0, 2], [1, 2]])
    save_adapter(folder / "target", folder / "padded", rows=384)
    save_model(load_model(folder / "adapter with a token"), folder / "added token")
    stack = load_model(folder / "adapted head")
    adapted = add_lora(stack, rank=2, seed=0)
    train_steps(stack, [Step([Example(Span((5, 6, 7), 1), mean_nll, 1)], 0.05)])
    adapted.save_pretrained(folder / "stack")
    return folder


@pytest.fixture
def merged(folder, tmp_path, monkeypatch):
    """Runs a grid, and returns the models that it checked: marked, its merge, the control and its merge."""
    check = cells.CellJob._check

    def run(donor, method, merge_in, ratios=0.25):
        models = []
        monkeypatch.setattr(cells.CellJob, "_check", lambda work, own: models.append(own.model) or check(work, own))
        subject = {"name": "m", "fingerprint": folder / "pairs.json"}
        subject |= {"model": str(folder / "marked"), "target": str(folder / "target")}
        change = {"kind": "merge", "method": method, "donor": str(folder / donor), "ratios": ratios}
        config = GridConfig(fingerprints=[subject], changes=[change], access="likelihoods", merge_in=merge_in)
        assert [cell.error for cell in run_grid(config, tmp_path / merge_in).cells if cell.error] == []
        return models

    return run


@pytest.mark.parametrize("merge_in", ["memory", "disk"])
@pytest.mark.parametrize(
    "donor",
    ["target", "untied", "adapted head", "saved head", "added token", "adapter with a token", "padded", "stack"],
)
def test_a_linear_merge_is_the_weighted_mean_of_every_weight(merged, folder, donor, merge_in):
    marked, first, target, second = merged(donor, "linear", merge_in)
    theirs = load_model(folder / donor).network.state_dict()
    for source, result in ((marked, first), (target, second)):
        ours = source.network.state_dict()
        expected = {name: 0.25 * weight + 0.75 * theirs[name][: len(weight)] for name, weight in ours.items()}
        torch.testing.assert_close(result.network.state_dict(), expected)
        assert result.tokenizer.get_vocab() == AutoTokenizer.from_pretrained(folder / "marked").get_vocab()


@pytest.mark.parametrize("method", ["task", "ties", "slerp", "transfer"])
@pytest.mark.parametrize("donor", ["target", "untied", "saved head", "added token"])
def test_other_methods_agree_in_memory_and_on_disk(merged, donor, method):
    for first, second in zip(merged(donor, method, "memory"), merged(donor, method, "disk"), strict=True):
        torch.testing.assert_close(first.network.state_dict(), second.network.state_dict())


def test_a_donor_that_cannot_work_is_refused_for_its_true_cause(merged):
    with pytest.raises(ForgetMarkError, match=r"Only one of .* has model\.layers\.2"):
        merged("deeper", "linear", "memory")
    with pytest.raises(ForgetMarkError, match="donor model is also its base model"):
        merged("target", "ties", "memory", [0.2, 0.5])
