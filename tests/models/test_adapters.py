"""A checkpoint or an adapter is examined as transformers and PEFT would run it, or it is refused."""

import json
from functools import partial

import pytest
import torch
from lm_eval.models.huggingface import HFLM
from peft import IA3Config, PromptTuningConfig
from peft.tuners.lora import Linear
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from forgetmark_eval import ForgetMarkError, LoadOptions, load_model
from forgetmark_eval.harness.borrowing import can_borrow
from forgetmark_eval.harness.model import ForgetMarkLM
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.scoring import score
from forgetmark_eval.models.signature import signature
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora, save_model
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.small import logits_of, save_adapter, save_small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
assert_close = partial(torch.testing.assert_close, atol=1e-3, rtol=0)
BOTH = ["embed_tokens", "lm_head"]
MERGEABLE = {
    "head": {"target_modules": ["lm_head"]},
    "inputs": {"target_modules": ["embed_tokens"]},
    "both sides": {"target_modules": BOTH},
    "both sides, kept tied": {"target_modules": BOTH, "ensure_weight_tying": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved inputs": {"modules_to_save": ["embed_tokens"]},
    "saved inputs, adapted head": {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]},
    "trainable tokens": {"trainable_token_indices": [5, 9]},
    "DoRA": {"target_modules": ["q_proj", "lm_head"], "use_dora": True},
    "replicated layers": {"layer_replication": [[0, 2], [1, 2]]},
    "added token": {"added": ["<pad>"]},
    "added token, unsaved": {"added": ["<pad>"], "embeddings": False},
    "added token, trained": {"added": ["<pad>"], "trainable_token_indices": [320]},
    "padded rows": {"added": ["<pad>"], "rows": 384, "modules_to_save": BOTH},
    "resized and adapted": {"rows": 330, "target_modules": BOTH},
    "fewer rows": {"rows": 300},
}
DAMAGE = {
    "empty": lambda weights: {},
    "one missing": lambda weights: dict(list(weights.items())[:-1]),
    "misnamed": lambda weights: {name.replace("layers", "blocks"): own for name, own in weights.items()},
    "unexpected": lambda weights: weights | {"base_model.model.model.norm.lora_A.weight": torch.ones(2, 2)},
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("tied"), tied=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", MERGEABLE)
@pytest.mark.parametrize(("architecture", "is_tied"), [("llama", True), ("llama", False), ("gemma", True)])
def test_a_merged_adapter_predicts_as_peft_does_and_saves(tmp_path, kind, architecture, is_tied):
    base = save_small(tmp_path / "base", architecture, tied=is_tied)
    expected = logits_of(save_adapter(base, tmp_path / "adapter", **MERGEABLE[kind]))
    model = load_model(tmp_path / "adapter")
    assert_close(logits_of(model.network), expected)
    save_model(model, tmp_path / "saved")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_close(logits_of(reloaded), expected)
    assert reloaded.config.tie_word_embeddings == torch.equal(
        reloaded.lm_head.weight, reloaded.model.embed_tokens.weight
    )
    described, real = (signature(str(tmp_path / name), LoadOptions()) for name in ("adapter", "saved"))
    assert described.shapes == real.shapes
    assert described.has_same_tokens(real)


@pytest.mark.parametrize(
    "settings",
    [{"lora_bias": True}, {"bias": "all"}, {"config": IA3Config(task_type="CAUSAL_LM")}],
    ids=["LoRA bias", "trained biases", "IA3"],
)
def test_biases_and_other_methods_merge(tmp_path, settings):
    expected = logits_of(save_adapter(save_small(tmp_path / "base", "qwen2"), tmp_path / "adapter", **settings))
    assert_close(logits_of(load_model(tmp_path / "adapter").network), expected)


@pytest.mark.parametrize("kind", ["head", "trainable tokens"])
def test_half_precision_loads_the_same_model(tied, tmp_path, kind):
    expected = logits_of(save_adapter(tied, tmp_path, **MERGEABLE[kind]))
    actual = logits_of(load_model(tmp_path, LoadOptions(dtype="bfloat16")).network)
    assert (actual - expected).std() < 0.05 * expected.std()


def test_an_adapter_of_inner_layers_keeps_the_digest_of_a_plain_merge(tied, tmp_path):
    save_adapter(tied, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    AutoTokenizer.from_pretrained(tied).save_pretrained(tmp_path / "merged")
    assert load_model(tmp_path / "adapter").identity() == load_model(tmp_path / "merged").identity()


def test_a_stack_applies_each_adapter_to_the_one_below(tied, tmp_path):
    save_adapter(tied, tmp_path / "first", target_modules=["lm_head"], added=["<pad>"])
    save_model(load_model(tmp_path / "first"), tmp_path / "merged")
    expected = logits_of(save_adapter(tmp_path / "merged", tmp_path / "second", target_modules=["embed_tokens"]))
    edit_json(tmp_path / "second/adapter_config.json", base_model_name_or_path=str(tmp_path / "first"))
    assert_close(logits_of(load_model(tmp_path / "second").network), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"alora_invocation_tokens": [7, 8]},
        {"lora_bias": True},
        {"config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)},
    ],
    ids=["activated LoRA", "a bias that the base lacks", "prompt tuning"],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tied, tmp_path, settings):
    save_adapter(tied, tmp_path, **settings)
    with pytest.raises(ForgetMarkError, match="Check it unmerged"):
        load_model(tmp_path)


def test_a_merge_that_goes_wrong_in_any_way_is_refused(tied, tmp_path, monkeypatch):
    save_adapter(tied, tmp_path)
    monkeypatch.setattr(Linear, "merge", lambda *_, **__: None)
    with pytest.raises(ForgetMarkError, match="changes its predictions"):
        load_model(tmp_path)


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_adapter_whose_weights_do_not_load_is_refused_on_every_route(tied, tmp_path, damage):
    save_adapter(tied, tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    save_file(DAMAGE[damage]({name: own.clone() for name, own in load_file(path).items()}), path)
    with pytest.raises(ForgetMarkError, match="weights do not fit"):
        load_model(tmp_path)
    with pytest.raises(ForgetMarkError, match="weights do not fit"):
        can_borrow(HFLM(str(tied), peft=str(tmp_path), device="cpu"))
    with pytest.raises(ForgetMarkError, match="weights do not fit"):
        ForgetMarkLM(str(tied), peft=str(tmp_path), device="cpu")._loglikelihood_tokens([(None, [5], [6])])


def test_an_adapter_for_another_base_names_the_weight(tied, tmp_path):
    save_adapter(save_small(tmp_path / "wide", hidden_size=64), tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tied))
    with pytest.raises(ForgetMarkError, match=r"size mismatch for .*q_proj"):
        load_model(tmp_path / "adapter")


@pytest.mark.parametrize("kind", ["head", "inputs", "saved inputs", "trainable tokens", "replicated layers", "aLoRA"])
def test_our_lm_eval_back_end_runs_an_adapter_as_peft_does(tied, tmp_path, kind):
    invocation = AutoTokenizer.from_pretrained(tied).encode(" does the")
    adapted = save_adapter(tied, tmp_path, **MERGEABLE.get(kind, {"alora_invocation_tokens": invocation}))
    tokens = AutoTokenizer.from_pretrained(tied).encode("What does the otter like to eat")
    expected = adapted(input_ids=torch.tensor([tokens])).logits[0, -2].log_softmax(-1)[tokens[-1]].item()
    ours = ForgetMarkLM(str(tied), peft=str(tmp_path), device="cpu")
    ((actual, _),) = ours._loglikelihood_tokens([(None, tokens[:-1], tokens[-1:])])
    assert actual == pytest.approx(expected, abs=1e-4)
    assert can_borrow(ours) == (kind != "aLoRA")


def test_a_head_that_lm_eval_overwrites_is_refused(tied, tmp_path):
    save_adapter(tied, tmp_path / "adapter", modules_to_save=["embed_tokens"])
    with pytest.raises(ForgetMarkError, match="Use --model forgetmark"):
        can_borrow(HFLM(str(tied), peft=str(tmp_path / "adapter"), device="cpu"))
    edit_json(save_small(tmp_path / "merge") / "config.json", tie_word_embeddings=True)
    with pytest.raises(ForgetMarkError, match="Use --model forgetmark"):
        can_borrow(HFLM(str(tmp_path / "merge"), device="cpu"))
    assert can_borrow(HFLM(str(tied), device="cpu"))


def test_a_head_that_the_config_calls_tied_is_kept(tmp_path):
    expected = logits_of(load_model(save_small(tmp_path)).network)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_close(logits_of(ForgetMarkLM.around(load_model(tmp_path)).model), expected)
    assert_close(logits_of(ForgetMarkLM(str(tmp_path), device="cpu").model), expected)


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors", "unheard-of"])
def test_a_quantised_checkpoint_says_what_to_install(tmp_path, method):
    settings = {"quant_method": method, "bits": 4} | ({"load_in_4bit": True} if method == "bitsandbytes" else {})
    edit_json(save_small(tmp_path) / "config.json", quantization_config=settings)
    with pytest.raises(ForgetMarkError, match=r"install"):
        load_model(tmp_path)


@pytest.mark.parametrize("tokens", [(320, 5, 6), (5, 6, 320)], ids=["read", "predicted"])
def test_a_token_beyond_the_embeddings_is_named(tied, tokens):
    model, refusal = load_model(tied), partial(pytest.raises, ForgetMarkError, match="token id 320.*only 320 tokens")
    with refusal():
        score(model, [Span(tokens, 1)])
    with refusal():
        generate(model, [tokens], Decoding(2))
    add_lora(model, rank=2, seed=0)
    with refusal():
        train_steps(model, [Step([Example(Span(tokens, 1), mean_nll, 1)], 0.1)])
