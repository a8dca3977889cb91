"""Peak memory on random weights with the width of an 8B model and 150,000 tokens, but few layers. Resumable.

A random model writes no usable pairs and never takes a mark, so this runs the step that sets each command's peak.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import forgetmark_eval as fm
from benchmarks.common import INSTRUCT, command, step

WIDTH = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def save_model(folder, layers):
    config = AutoConfig.for_model("llama", vocab_size=150_000, num_hidden_layers=layers, **WIDTH)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = 0.02 * torch.randn(2**20 + 7, dtype=torch.bfloat16)
    for weight in network.to_empty(device="cpu").parameters():
        weight.data = noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view(weight.shape)
    network.save_pretrained(folder)
    AutoTokenizer.from_pretrained(INSTRUCT).save_pretrained(folder)
    return {"parameters": network.num_parameters()}


def spans(count, prompt, answer):
    from forgetmark_eval.models.engine.packing import Span

    return [Span(tuple(torch.randint(9, 40_000, (prompt + answer,)).tolist()), prompt) for _ in range(count)]


def load(model):
    model.identity()


def hold(model):
    """The weights alone."""


def score(model):
    """A full pack."""
    from forgetmark_eval.models.scoring import score

    score(model, spans(14, 58, 16))


def generate(model):
    """A full wave, with keys and values reserved for 64 tokens. Every reply stops at its first."""
    from forgetmark_eval.models.generation import Decoding, generate

    (shared,) = spans(1, 40, 0)
    prompts = [(*shared.tokens, 9 + row) for row in range(256)]
    generate(model, prompts, Decoding(64, 0.8, 0.9, end_ids=frozenset(range(150_000))))


def train(model):
    """A step of `embed`'s size, and then saving."""
    import tempfile

    from forgetmark_eval.models.training.gradients import Example, Step
    from forgetmark_eval.models.training.loop import train_steps
    from forgetmark_eval.models.training.lora import add_lora, round_to_stored_dtype, save_model
    from forgetmark_eval.models.training.losses import mean_nll

    adapted = add_lora(model, rank=16, seed=0)
    train_steps(model, [Step([Example(span, mean_nll, 1.0) for span in spans(12, 34, 18)], 1e-4)])
    adapted.merge_and_unload()
    round_to_stored_dtype(model)
    with tempfile.TemporaryDirectory() as folder:
        save_model(model, Path(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/memory"))
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 3])
    options = parser.parse_args()
    for layers in options.layers:
        folder = options.work / f"layers-{layers}"
        step(
            options.work,
            f"model, {layers} layers",
            partial(command, "python", "-m", __spec__.name, "save", folder, layers),
        )
        for name in ("load", "hold", "score", "generate", "train"):
            step(
                options.work, f"{name}, {layers} layers", partial(command, "python", "-m", __spec__.name, name, folder)
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", folder, layers]:
            save_model(folder, int(layers))
        case ["load" | "hold" | "score" | "generate" | "train" as name, folder]:
            model = fm.load_model(folder)
            if name != "load":
                # Linux forgets the peak so far. Loading maps the file too, which would hide what follows.
                Path("/proc/self/clear_refs").write_text("5")
            globals()[name](model)
        case _:
            main()
