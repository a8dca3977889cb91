"""What only a GPU runs, against the plain way. Those parts that a CPU can run are tested there too."""

import numpy as np
import pytest
import torch

from forgetmark_eval import LoadOptions, load_model
from forgetmark_eval.models.engine import accelerator
from forgetmark_eval.models.engine.attention import TreeLayout
from forgetmark_eval.models.engine.packing import Span, pack_sequences
from forgetmark_eval.models.scoring import score
from forgetmark_eval.models.training import gradients
from tests.support.small import TOKENS, logits_of, save_small
from tests.support.tiny import INSTRUCT

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU.")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("count", "longest"), [(1, 1), (1, 64), (40, 30), (9, 300)])
def test_blocks_at_once_attend_to_each_nodes_ancestors(device, count, longest):
    random = np.random.default_rng(0)
    sequences = [tuple(random.integers(2, size=longest - number % longest).tolist()) for number in range(count)]
    (pack,) = pack_sequences(sequences, [1] * count, max_tokens=9999, max_outputs=9999, limit=longest)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(pack.tokens), 8, device=device, requires_grad=True) for heads in (6, 2, 2)]
    nodes = torch.arange(len(pack.tokens), device=device)
    ancestors = (nodes <= nodes[:, None]) & (nodes[:, None] < nodes.new_tensor(pack.ends))
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, ancestors, enable_gqa=True)
    found = TreeLayout(pack, torch.device(device), at_once=True).attend(*inputs, None)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(one.square().sum(), inputs) for one in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("architecture", "fused"), [("llama", 5), ("qwen3", 9), ("olmo2", 9), ("gemma2", 0)])
def test_only_plain_norms_are_fused(architecture, fused, tmp_path):
    network = load_model(save_small(tmp_path, architecture), LoadOptions(device="cpu")).network
    for name, weight in network.named_parameters():
        weight.add_(torch.rand_like(weight), alpha=float("norm" in name))
    expected, forwards = logits_of(network), accelerator.fused_norms(network)
    for module, forward in forwards.items():
        module.forward = forward
    assert len(forwards) == fused
    torch.testing.assert_close(logits_of(network), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_tf32_keeps_the_weights_and_nearly_the_scores_and_is_not_left_on(device, tmp_path):
    folder, before = save_small(tmp_path, hidden_size=128, initializer_range=0.05), torch.get_float32_matmul_precision()
    spans = [Span(tuple(TOKENS[0].tolist()) * 13, start) for start in (1, 470)]
    exact, quick = (load_model(folder, LoadOptions(device=device, dtype=dtype)) for dtype in ("float32", "tf32"))
    torch.testing.assert_close(quick.network.state_dict(), exact.network.state_dict(), atol=0, rtol=0)
    scores = [[one.mean for one in score(model, spans)] for model in (exact, quick)]
    assert scores[1] == pytest.approx(scores[0], abs=2e-3)
    assert (scores[0] == scores[1]) == (device == "cpu")
    assert torch.get_float32_matmul_precision() == before


@pytest.mark.parametrize(("name", "bears_it"), [(INSTRUCT, True), ("EleutherAI/pythia-70m", False)])
def test_a_model_that_bfloat16_ruins_is_trained_in_float32(name, bears_it, monkeypatch):
    monkeypatch.setattr(gradients, "has_native_bfloat16", lambda _: True)
    assert gradients.trains_in_bfloat16(load_model(name, to_train=True)) == bears_it
