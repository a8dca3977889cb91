"""A GPU idles whenever the host reads a result. The reads can be counted on a CPU, and must not grow with the work."""

import json
from dataclasses import replace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks import gpu
from forgetmark_eval import load_model
from forgetmark_eval.audits.data import Item
from forgetmark_eval.audits.unlearning.releases import Release
from forgetmark_eval.fingerprint.embed.blend import blend_examples
from forgetmark_eval.fingerprint.embed.examples import TrainingData
from forgetmark_eval.fingerprint.embed.objectives import bounded
from forgetmark_eval.models.engine import budgets
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.prompts import PLAIN
from forgetmark_eval.models.scoring import likeliest_next, score
from forgetmark_eval.models.training.gradients import Example, Step, accumulate_gradients
from forgetmark_eval.models.training.losses import mean_nll
from tests.support.small import save_small

READS = {Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.__index__}


class Counting(TorchFunctionMode):
    reads = calls = 0

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        self.reads, self.calls = self.reads + (function in READS), self.calls + 1
        return function(*arguments, **keywords or {})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    model = load_model(save_small(tmp_path_factory.mktemp("small")))
    assert model.packing_limit
    return model


def spans(count):
    return [Span((5, 6 + n, *range(7, 9 + n % 9)), 2) for n in range(count)]


def prompts(count):
    return [span.tokens for span in spans(count)]


def mixed_examples(model, count):
    own = spans(count)
    examples = bounded(TrainingData(model, own, own, own, [("a", "b")] * count, PLAIN, 0))
    marked = [example for index in range(count) for example in examples.marked(index, 0.5, None)]
    blended = [example for half in (True, False) for example in blend_examples(model, own, marked=half)]
    return [*examples.controls, *marked, *blended, *(Example(span, mean_nll, 0.1) for span in own)]


def gradient(model, examples):
    weight = model.network.lm_head.weight.requires_grad_()
    accumulate_gradients(model, Step(examples, 0), half=False)
    found, weight.grad = weight.grad, None
    weight.requires_grad_(False)
    return found


@pytest.mark.parametrize(
    "work",
    [
        lambda model, count: score(model, spans(count)),
        lambda model, count: likeliest_next(model, prompts(count), 5),
        lambda model, count: Release(model, ()).read([Item(f"{n}", "so") for n in range(count)]),
        lambda model, count: Release(model, ("a", "b")).read([Item(f"{n}", "a") for n in range(count)]),
        lambda model, count: generate(
            model, prompts(count), Decoding(4, 1.0, end_ids=frozenset()), avoid=[[[1]]] * count
        ),
    ],
    ids=["score", "first tokens", "responses", "labels", "generate"],
)
def test_the_device_is_read_as_often_for_many_requests_as_for_two(model, work):
    reads = []
    for count in (2, 60):
        with Counting() as counted:
            work(model, count)
        reads.append(counted.reads)
    assert 0 < reads[0] == reads[1] <= 12


def test_an_update_reads_once_and_computes_its_losses_together(model):
    counts = []
    for examples in (mixed_examples(model, 2), mixed_examples(model, 12)):
        with Counting() as counted:
            gradient(model, examples)
        counts.append(counted)
    assert counts[0].reads == counts[1].reads == 1
    assert counts[1].calls < 2 * counts[0].calls


def test_losses_that_are_computed_together_are_those_of_each_example_alone(model):
    examples = mixed_examples(model, 9)
    with torch.no_grad():
        model.network.lm_head.weight.mul_(1.2)
    alone = [one._replace(loss=one.loss.__call__) for one in examples]
    assert torch.allclose(gradient(model, examples), gradient(model, alone), atol=1e-4)


def test_budgets_follow_the_devices_memory(model, monkeypatch):
    found = []
    for free in (2**10, 2**25, 2**27, 2**40):
        monkeypatch.setattr(budgets, "free_bytes", lambda _, free=free: free)
        found.append((*budgets.pack_budget(model), budgets.decoding_rows(model, 100)))
        assert len(generate(model, prompts(3), Decoding(2))) == len(score(model, spans(3))) == 3
    assert [4 * size for size in found[1]] == list(found[2])
    assert (found[0], found[3][::2]) == ((512, 1, 1), (16_384, 4096))


def test_the_gpu_benchmark_runs_on_a_cpu(capsys):
    gpu.main(["--shape", "tiny", "--scale", "0.01"])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [len(row.get("times_as_fast", ())) for row in rows] == [2] * 6 + [0]


def test_samples_that_agree_are_computed_once_and_are_those_of_separate_runs(model):
    asked, rows = [prompt for prompt in prompts(3) for _ in range(8)], []
    decoding = Decoding(6, temperature=0.3, seed=tuple(range(24)), end_ids=frozenset(range(0, 320, 9)))
    with model.network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits[..., 0].numel())):
        together = generate(model, asked, decoding)
    apart = [generate(model, [prompt], replace(decoding, seed=(n,)))[0] for n, prompt in enumerate(asked)]
    assert [reply.tokens for reply in together] == [reply.tokens for reply in apart]
    fed = {(prompt, *reply.tokens[:end]) for prompt, reply in zip(asked, apart, strict=True) for end in range(6)}
    assert 3 * 6 < sum(rows) == len(fed) < sum(len(reply.tokens) for reply in apart)
