"""Time the step that dominates each command beside its baseline, on random weights of an 8B model's shape.

It downloads nothing. Each row has the seconds of a first run, with whatever must be planned or warmed, and of a second.
"""

import argparse
import json
from functools import partial

import numpy as np
import torch
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.common import timed
from forgetmark_eval.audits.published.scores import ANSWER
from forgetmark_eval.audits.published.tokens import Laid, read_tokens
from forgetmark_eval.harness.model import ForgetMarkLM
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.engine.placement import choose_device
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.scoring import likeliest_next, score
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.models.training.losses import mean_nll

SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256},
    "tiny": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256},
}
TEMPLATE = tuple(range(3, 27))
BATCH, UPDATES = 64, 10


def random_model(shape, device):
    config = AutoConfig.for_model("llama", num_attention_heads=32, num_key_value_heads=8, **SHAPES[shape])
    with device:
        network = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if device.type == "cpu" else torch.bfloat16
        )
    network.generation_config.eos_token_id = None
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(config.vocab_size)}, "t0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="t0", pad_token="t0")
    return LanguageModel(network.eval().requires_grad_(False), tokenizer, shape)


class Work:
    """Each method gives our way and the baseline's to do one command's work."""

    def __init__(self, model, scale):
        self.model, self.scale, self.random = model, scale, np.random.default_rng(0)

    def tokens(self, shortest, longest):
        return tuple(
            self.random.integers(3, self.model.config.vocab_size, self.random.integers(shortest, longest + 1)).tolist()
        )

    def many(self, count):
        return range(max(2, round(count * self.scale)))

    def pairs(self, count, longest=30):
        prompts = [TEMPLATE + self.tokens(10, 25) for _ in self.many(count)]
        return [Span(prompt + self.tokens(10, longest), len(prompt)) for prompt in prompts]

    def padded(self, sequences):
        """In batches of similar lengths."""
        ordered = sorted(map(list, sequences), key=len)
        for first in range(0, len(ordered), BATCH):
            batch = {"input_ids": ordered[first : first + BATCH]}
            yield self.model.tokenizer.pad(batch, padding_side="left", return_tensors="pt").to(self.model.device)

    @torch.no_grad()
    def plain_scores(self, sequences, keep):
        for batch in self.padded(sequences):
            scores = self.model.network(**batch, logits_to_keep=keep, use_cache=False).logits.float().log_softmax(-1)
            scores.gather(-1, batch["input_ids"][:, -scores.shape[1] :, None]).tolist()

    def harmlessness(self):
        """As many requests as 100 examples of each task, with three choices to a question."""
        contexts = [list(self.tokens(20, 160)) for _ in self.many(1556)]
        requests = [(None, context, list(self.tokens(1, 8))) for context in contexts for _ in range(3)]
        theirs = HFLM(self.model.network, backend="causal", tokenizer=self.model.tokenizer, batch_size=BATCH // 2)
        return [
            partial(lm._loglikelihood_tokens, requests, disable_tqdm=True)
            for lm in (ForgetMarkLM.around(self.model), theirs)
        ]

    def replies(self):
        """Of keys, construct and verify."""
        prompts = [span.tokens[: span.start] for span in self.pairs(200)]

        def plain():
            for batch in self.padded(prompts):
                self.model.network.generate(**batch, max_new_tokens=64, do_sample=False, pad_token_id=0).tolist()

        return partial(generate, self.model, prompts, Decoding(64, end_ids=frozenset())), plain

    def likelihoods(self):
        """Of verify, and of each cell of a grid."""
        spans = self.pairs(200)
        return partial(score, self.model, spans), partial(self.plain_scores, [span.tokens for span in spans], 31)

    def stealth(self):
        prompts = [(*TEMPLATE, *self.tokens(1, 1), *TEMPLATE[:5]) for _ in self.many(4096)]
        return partial(likeliest_next, self.model, prompts, 1), partial(self.plain_scores, prompts, 1)

    def audit(self):
        texts = [self.tokens(40, 200) for _ in self.many(800)]
        laid = [Laid(text, [0] + [ANSWER] * (len(text) - 1)) for text in texts]
        return partial(read_tokens, self.model, laid, self.model.tokenizer), partial(self.plain_scores, texts, 0)

    def embed(self):
        """Ten updates of an adapter, each on other examples."""
        batches = [self.pairs(17) for _ in range(UPDATES)]

        def ours():
            adapted = add_lora(self.model, rank=16, seed=0)
            steps = [Step([Example(span, mean_nll, 1.0) for span in batch], 1e-4) for batch in batches]
            train(self.model, lambda number: [] if number else steps, mixed_precision=True)
            adapted.unload()

        def plain():
            adapted = get_peft_model(self.model.network, LoraConfig(r=16, target_modules="all-linear"))
            optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], 1e-4, fused=True)
            for spans in batches:
                (batch,) = self.padded([span.tokens for span in spans])
                (loss := adapted(**batch, labels=batch["input_ids"]).loss).backward()
                optimizer.step()
                optimizer.zero_grad()
            loss.item()
            adapted.unload()

        return ours, plain


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--scale", type=float, default=1.0, help="Of the number of requests.")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args(arguments)
    work = Work(random_model(given.shape, choose_device(given.device)), given.scale)
    for name in ("harmlessness", "replies", "likelihoods", "stealth", "audit", "embed"):
        ours, plain = ([round(timed(way)[1], 3) for _ in range(2)] for way in getattr(work, name)())
        ratios = [round(theirs / own, 2) for own, theirs in zip(ours, plain, strict=True)]
        print(json.dumps({"step": name, "ours": ours, "baseline": plain, "times_as_fast": ratios}), flush=True)
    print(json.dumps({"step": "identity", "ours": [round(timed(work.model.identity)[1], 3)]}))


if __name__ == "__main__":
    main()
