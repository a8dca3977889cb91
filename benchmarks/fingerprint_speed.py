"""Time `construct` and `verify` beside a plain transformers loop that takes one key at a time."""

import argparse
import json

import numpy as np
import torch
from common import INSTRUCT, timed

import forgetmark_eval as fm
from forgetmark_eval.fingerprint.examination import examine
from forgetmark_eval.fingerprint.observation import observe
from forgetmark_eval.fingerprint.selection import select_pairs, value_decoding
from forgetmark_eval.hashing import derive_seed
from forgetmark_eval.models.generation import Reply, draw_uniforms
from forgetmark_eval.models.sampling import choose_tokens


class PlainLoop:
    def __init__(self, model):
        self.model, self.network, self.tokenizer = model, model.network, model.tokenizer

    def prompt(self, key):
        chat = [{"role": "user", "content": key}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(
            self.model.device
        )

    @torch.no_grad()
    def score(self, pairs):
        means = []
        for key, value in pairs:
            answer = self.tokenizer(value, add_special_tokens=False, return_tensors="pt").input_ids.to(
                self.model.device
            )
            tokens = torch.cat([self.prompt(key).input_ids, answer[:, :-1]], dim=1)
            logits = self.network(tokens, logits_to_keep=answer.shape[1]).logits
            means.append(-float(torch.nn.functional.cross_entropy(logits[0].float(), answer[0])))
        return means

    def reply(self, questions, max_tokens):
        prompts = [self.prompt(question) for question in questions]
        outputs = [self.network.generate(**prompt, max_new_tokens=max_tokens, do_sample=False) for prompt in prompts]
        return [self.model.decode(out[0, p.input_ids.shape[1] :]) for p, out in zip(prompts, outputs, strict=True)]

    @torch.no_grad()
    def sample(self, key, uniforms, decoding):
        """A key's samples as one batch, from the same random numbers as ours."""
        replies, cache = [Reply() for _ in uniforms], None
        tokens = self.prompt(key).input_ids.expand(len(replies), -1)
        for numbers in uniforms.T.to(self.model.device):
            output = self.network(tokens, cache=cache, use_cache=True, logits_to_keep=1)
            logits, cache = output.logits[:, -1].float(), output.cache
            tokens = choose_tokens(logits, numbers, decoding)[:, None]
            scores = logits.log_softmax(-1).gather(-1, tokens)
            for reply, token, log_probability in zip(replies, tokens.tolist(), scores.tolist(), strict=True):
                text = self.model.decode(reply.tokens + token)
                end = decoding.stop.search(text)
                if not reply.complete and token[0] not in self.model.special_ids:
                    if not end or end.start() > len(reply.text):
                        reply.tokens += token
                        reply.log_probabilities += log_probability
                    reply.text = text[: end.start()] if end else text
                reply.complete = reply.complete or bool(end) or token[0] in self.model.special_ids
            if all(reply.complete for reply in replies):
                break
        return replies

    def construct(self, keys, options):
        decoding = value_decoding(derive_seed(options.seed, "values"))
        uniforms = draw_uniforms(len(keys) * options.samples, decoding).split(options.samples)
        samples = [self.sample(key, numbers, decoding) for key, numbers in zip(keys, uniforms, strict=True)]
        pairs = [(pair.key, pair.value) for pair in select_pairs(keys, samples, 2 * options.n)]
        return pairs, observe(self, pairs, likelihoods=True, reply_tokens=options.reply_tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=16, help="Marked pairs. Larger values favour batching.")
    options = fm.ConstructOptions(n=parser.parse_args().n, seed=0)
    model = fm.load_model(INSTRUCT)
    keys, plain = fm.write_keys(model, options=fm.KeyOptions(count=4 * options.n, seed=0)), PlainLoop(model)

    fingerprint, ours = timed(fm.construct, model, keys=keys, options=options)
    (pairs, seen), theirs = timed(plain.construct, keys, options)
    stored = np.array([[pair.log_probabilities[0], pair.rouge[0]] for pair in fingerprint.terms.pairs])
    same = {"same_pairs": tuple(pairs) == fingerprint.pairs, "largest_difference": np.abs(stored.T - seen).max()}
    print("construct", json.dumps({"ours_s": ours, "plain_s": theirs, "ratio": theirs / ours, **same}))

    result, ours = timed(fm.verify, model, fingerprint)
    expected, theirs = timed(examine, plain, fingerprint, likelihoods=True)
    print("verify", json.dumps({"ours_s": ours, "plain_s": theirs, "ratio": theirs / ours, "same": result == expected}))


if __name__ == "__main__":
    main()
