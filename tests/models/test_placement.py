"""Where weights live changes no figure. The disk stands in for offloading, and the meta device for a GPU."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from forgetmark_eval import ForgetMarkError, LoadOptions, load_model
from forgetmark_eval.models import loading
from forgetmark_eval.models.engine import placement
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.engine.placement import copy_weights_in, is_on_disk, memory_limits
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.scoring import score
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora, save_model
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.commands import error_of, run_json
from tests.support.small import TOKENS, save_adapter, save_small

SPANS = [Span(tuple(range(5, end)), 3) for end in (9, 20, 31)]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def limit_for(source, share=0.8):
    return share * sum(weight.nbytes for weight in load_model(source).network.parameters()) / 2**30


def load_split(source, share=0.8):
    return load_model(source, LoadOptions(device="cpu", device_map="auto", max_cpu_memory=limit_for(source, share)))


def split_flags(source):
    assert {is_on_disk(weight) for weight in load_split(source).network.parameters()} == {True, False}
    return "--device-map", "auto", "--max-cpu-memory", limit_for(source)


def figures(model):
    return score(model, SPANS), generate(model, [span.tokens for span in SPANS], Decoding(5)), model.identity()


@pytest.mark.parametrize("share", [0.8, 0])
@pytest.mark.parametrize(("architecture", "tied"), [("llama", True), ("mixtral", False), ("gemma2", True)])
def test_a_split_model_gives_the_figures_of_the_whole(tmp_path, architecture, tied, share):
    folder = save_small(tmp_path / "model", architecture, tied=tied, num_hidden_layers=5)
    split = load_split(folder, share)
    assert {is_on_disk(weight) for weight in split.network.parameters()} == {True, not share}
    assert figures(split) == figures(load_model(folder))
    assert list((tmp_path / "cache" / "forgetmark").iterdir()) == []


def test_an_adapter_is_merged_into_offloaded_weights_and_leaves_the_checkpoint_alone(tmp_path):
    base = save_small(tmp_path / "base", tied=True)
    before = (base / "model.safetensors").read_bytes()
    save_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "lm_head"])
    assert figures(load_split(tmp_path / "adapter", 0)) == figures(load_model(tmp_path / "adapter"))
    assert (base / "model.safetensors").read_bytes() == before


def test_a_split_half_precision_model_is_saved_as_it_came(tmp_path):
    folder = save_small(tmp_path / "model", "mixtral", dtype="bfloat16")
    save_model(load_split(folder, 0), tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_embed_writes_the_same_weights_when_split(talker, quickly, licensed, tmp_path):
    using = ("--fingerprint", licensed / "licensees/Acme.json", *split_flags(talker))
    run_json("embed", talker, *using, *quickly, "-o", tmp_path / "split")
    assert (tmp_path / "split/model.safetensors").read_bytes() == (licensed / "Acme/model.safetensors").read_bytes()


def test_evidence_is_the_same_when_split(licensed, tmp_path):
    def evidence(path, *flags):
        run_json(
            "verify", licensed / "Acme", "--fingerprint", licensed / "licensees/Acme.json", "--evidence", path, *flags
        )
        saved = json.loads(path.read_text())
        return (
            saved["result"]["p_value"],
            saved["procedure"]["settings"],
            *map(saved["transcript"].get, ("scores", "replies")),
        )

    assert evidence(tmp_path / "split.json", *split_flags(licensed / "Acme")) == evidence(tmp_path / "whole.json")


def test_harmlessness_is_the_same_when_split(data, tmp_path):
    model, before = (save_small(tmp_path / str(seed), seed=seed, num_hidden_layers=5) for seed in (0, 1))
    command = ("harmlessness", model, "--before", before, "--task", "boolq")
    whole = run_json(*command)
    shutil.rmtree(tmp_path / "cache")
    assert run_json(*command, *split_flags(model)) == whole


def test_only_the_running_block_is_on_the_device(tmp_path):
    network = load_model(save_small(tmp_path, tied=True)).network
    network.model.rotary_emb.to("meta")
    copy_weights_in(network, torch.device("meta"))
    (first, second), seen = network.model.layers, []
    second.mlp.register_forward_pre_hook(
        lambda *_: seen.extend(block.mlp.up_proj.weight.device.type for block in (first, second))
    )
    mask = torch.zeros(1, 1, TOKENS.shape[1], TOKENS.shape[1], device="meta")
    assert network(input_ids=TOKENS.to("meta"), attention_mask=mask).logits.is_meta
    assert seen == ["cpu", "meta"]
    assert {weight.device for weight in network.parameters()} == {CPU}


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
def test_training_through_copied_weights_gives_the_same_model(tmp_path, architecture, monkeypatch):
    plain, copied = (load_model(save_small(tmp_path, architecture)) for _ in range(2))
    original, to = plain.identity(), torch.Tensor.to
    # To the CPU, `to` would make no copy.
    monkeypatch.setattr(torch.nn.Parameter, "to", lambda weight, *args, **more: to(weight, *args, **more).clone())
    copy_weights_in(copied.network, CPU)
    merged = []
    for model in (plain, copied):
        adapted = add_lora(model, rank=2, seed=0)
        train_steps(model, [Step([Example(span, mean_nll, 1) for span in SPANS], 0.01)] * 2)
        merged.append(copy.deepcopy(adapted).merge_and_unload().state_dict())
        adapted.merge_and_unload()
    assert plain.identity() != original
    torch.testing.assert_close(*merged)


@pytest.mark.parametrize(
    ("device", "settings", "expected"),
    [
        ("cuda", {}, {0: 8, 1: 16, "cpu": 80}),
        ("cuda", {"max_gpu_memory": 12, "max_cpu_memory": 0}, {0: 10, 1: 12, "cpu": 0}),
        ("cuda:1", {}, {1: 16, "cpu": 80}),
    ],
)
def test_memory_limits_leave_room_and_follow_the_options(monkeypatch, device, settings, expected):
    monkeypatch.setattr(placement, "get_max_memory", lambda: {0: 10 * 2**30, 1: 20 * 2**30, "cpu": 100 * 2**30})
    limits = memory_limits(torch.device(device), LoadOptions(device_map="auto", **settings))
    assert {place: size / 2**30 for place, size in limits.items()} == expected


def test_a_limit_without_a_device_map_is_refused(tiny_chat, fingerprint_file):
    assert "needs --device-map auto" in error_of(
        "verify", tiny_chat, "--fingerprint", fingerprint_file, "--max-cpu-memory", 1
    )


@pytest.fixture
def on_a_gpu(monkeypatch):
    """What `from_pretrained` is asked for, if the device is not the CPU."""
    asked, real = {}, AutoModelForCausalLM.from_pretrained

    def from_pretrained(path, **settings):
        asked.update(settings)
        return real(path, **settings | {"device_map": None})

    monkeypatch.setattr(loading, "choose_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)
    return asked


def test_weights_go_straight_to_the_device_with_no_kernels_from_the_hub(tmp_path, on_a_gpu):
    load_model(save_small(tmp_path))
    assert (on_a_gpu["device_map"], on_a_gpu["use_kernels"]) == ({"": torch.device("meta")}, False)


@pytest.mark.parametrize(
    ("weights", "claimed", "scored", "trained"),
    [
        ("float16", "float16", "float16", "float32"),
        ("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", None, "bfloat16", "bfloat16"),
        ("float32", None, "float32", "float32"),
        # Rounding twice would change the digest.
        ("float32", "float16", "float32", "float32"),
    ],
)
def test_the_precision_on_a_gpu(tmp_path, on_a_gpu, weights, claimed, scored, trained):
    config = save_small(tmp_path, dtype=weights) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": claimed}))
    models = load_model(tmp_path), load_model(tmp_path, to_train=True)
    assert [model.network.dtype for model in models] == [getattr(torch, scored), getattr(torch, trained)]
    assert models[0].stored_dtype == getattr(torch, claimed or weights)
    assert models[0].identity() == models[1].identity()


def test_a_generation_config_that_transformers_would_not_save_is_kept(tmp_path):
    (save_small(tmp_path / "model") / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    save_model(load_model(tmp_path / "model"), tmp_path / "saved")
    assert load_model(tmp_path / "saved").network.generation_config.temperature == 0.6


def test_embed_refuses_a_full_disk_before_it_trains(tiny_chat, fingerprint_file, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "Free some space" in error_of("embed", tiny_chat, "--fingerprint", fingerprint_file, "-o", tmp_path / "out")
    assert not (tmp_path / "out.partial").exists()


def test_a_quantised_target_is_refused_and_still_scores(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    folder = save_small(tmp_path / "model")
    packed = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=TorchAoConfig(Int8WeightOnlyConfig(version=2))
    )
    expected = [one.mean for one in score(load_model(folder), SPANS)]
    packed.save_pretrained(folder)
    model = load_model(folder)
    assert [one.mean for one in score(model, SPANS)] == pytest.approx(expected, abs=0.1)
    with pytest.raises(ForgetMarkError, match=r"quantised \(torchao\)"):
        model.require_unrounded()


def test_mxfp4_experts_are_unpacked_so_that_they_can_be_marked(tmp_path):
    folder = save_small(tmp_path / "model", "gpt_oss", dtype="bfloat16")
    weights = load_file(folder / "model.safetensors")
    for name in [name for name, weight in weights.items() if weight.ndim == 3]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    model = load_model(folder, to_train=True)
    model.require_unrounded()
    save_model(model, tmp_path / "saved")
    assert figures(load_model(tmp_path / "saved")) == figures(model)
