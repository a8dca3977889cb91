"""A checkpoint that also sees is marked in its language model, and stays whole."""

import hashlib
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from forgetmark_eval import embed, load_model
from forgetmark_eval.fingerprint.embed import run
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.scoring import score
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.small import TOKENS, logits_of, save_adapter, save_small
from tests.support.tiny import PAIRS, fingerprint_for

_SIZE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZE | {"vocab_size": 320, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None, "max_position_embeddings": 512}
_VISION = _SIZE | {"image_size": 16, "patch_size": 4}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LLAMA4 = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32, "intermediate_size": 128}
FAMILIES = {
    "gemma3": {"text_config": _TEXT, "vision_config": _VISION, "mm_tokens_per_image": 4},
    "mistral3": {
        "text_config": _TEXT | {"model_type": "mistral"},
        "vision_config": _VISION | {"model_type": "pixtral"},
    },
    "qwen3_5": {
        "text_config": _TEXT | _LINEAR,
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 4,
            "out_hidden_size": 32,
        },
    },
    "llama4": {
        "text_config": _TEXT | {"num_local_experts": 2, "intermediate_size_mlp": 64},
        "vision_config": _VISION | _LLAMA4,
    },
}
PROCESSOR = {"preprocessor_config.json": '{"size": 16}', "processor_config.json": '{"image_seq_length": 4}'}


@pytest.fixture(scope="module", params=FAMILIES)
def target(request, tmp_path_factory):
    folder = save_small(tmp_path_factory.mktemp(request.param))
    config = AutoConfig.for_model(request.param, **json.loads(json.dumps(FAMILIES[request.param])))
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name, text in PROCESSOR.items():
        (folder / name).write_text(text)
    return folder


def train_briefly(schedule, _):
    model = schedule.model
    """A random model knows nothing that it could forget."""
    adapted = add_lora(model, rank=2, seed=0)
    train_steps(model, [Step([Example(Span(tuple(range(5, 25)), 1), mean_nll, 1)], 0.05)])
    return adapted, 1


def test_it_scores_and_replies_as_the_whole_model_does(target):
    whole, model = AutoModelForImageTextToText.from_pretrained(target, dtype=torch.float32), load_model(target)
    logits, tokens = logits_of(whole)[0], tuple(TOKENS[0].tolist())
    expected = -float(mean_nll(logits[:-1], TOKENS[0, 1:]))
    assert score(model, [Span(tokens, 1)])[0].mean == pytest.approx(expected, abs=1e-4)
    replied = whole.generate(TOKENS, max_new_tokens=3, do_sample=False)[0, -3:].tolist()
    assert generate(model, [tokens], Decoding(3, end_ids=frozenset()))[0].tokens == replied


def test_it_comes_out_of_embed_whole(target, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "plan_mark", lambda model, *_: SimpleNamespace(model=model, require_in=lambda: None))
    monkeypatch.setattr(run, "train_mark", train_briefly)
    monkeypatch.setattr(run, "_verify", lambda *_: None)
    output = tmp_path / "marked"
    embed(target, fingerprint_for(target, PAIRS[:32]), output)
    before, after = (load_file(folder / "model.safetensors") for folder in (target, output))
    assert after.keys() == before.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"language_model" in name for name in changed} == {True}
    assert {"language_model" in name for name in load_file(tmp_path / "marked-adapter/adapter_model.safetensors")} == {
        True
    }
    assert {name: (output / name).read_text() for name in PROCESSOR} == PROCESSOR
    configs = [AutoConfig.from_pretrained(folder) for folder in (target, output)]
    assert configs[1].architectures == configs[0].architectures
    assert configs[1].text_config.dtype == torch.bfloat16
    assert load_model(tmp_path / "marked-adapter").identity() == load_model(output).identity()


@pytest.mark.parametrize("target", ["gemma3", "qwen3_5", "llama4"], indirect=True)
def test_the_digest_is_that_of_the_causal_class(target):
    """Stored fingerprints hold it."""
    hasher = hashlib.sha256()
    for name, weight in sorted(AutoModelForCausalLM.from_pretrained(target).named_parameters()):
        hasher.update(name.encode() + weight.detach().flatten().view(torch.uint8).numpy().tobytes())
    assert {load_model(target, to_train=to_train).identity() for to_train in (False, True)} == {hasher.hexdigest()}


@pytest.mark.parametrize("target", ["qwen3_5"], indirect=True)
def test_an_adapter_of_the_language_model_alone_loads(target, tmp_path):
    expected = logits_of(save_adapter(target, tmp_path).float())
    torch.testing.assert_close(logits_of(load_model(tmp_path).network), expected, atol=0.1, rtol=0)
