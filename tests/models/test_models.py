"""The scorer, the generator and the training loop, each against a naive version."""

import json
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import GenerationConfig

from forgetmark_eval import ForgetMarkError, LoadOptions, load_model
from forgetmark_eval.models.engine.packing import Span, pack_sequences
from forgetmark_eval.models.engine.sampling import choose_tokens
from forgetmark_eval.models.generation import Decoding, generate
from forgetmark_eval.models.prompts import PLAIN, choose_template, encode_pairs, encode_prompts, own_template
from forgetmark_eval.models.scoring import score, token_log_probabilities
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import train
from forgetmark_eval.models.training.lora import add_lora
from forgetmark_eval.suspects.local import LocalSuspect
from tests.support.tiny import ARCHITECTURES, INSTRUCT, PAIRS, save_tiny

QUESTIONS = [key for key, _ in PAIRS[:6]]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request, tmp_path_factory):
    return load_model(save_tiny(tmp_path_factory.mktemp(request.param), request.param))


def branching_spans(count, longest):
    """Sequences that share prefixes of every length, including whole ones."""
    random = np.random.default_rng(0)
    sequences = [tuple(random.integers(20, 999, longest).tolist())]
    for _ in range(count - 1):
        stem = sequences[random.integers(len(sequences))][: random.integers(2, longest)]
        sequences.append(stem + tuple(random.integers(20, 999, random.integers(longest - len(stem))).tolist()))
    return [Span(tokens, max(1, len(tokens) - int(random.integers(1, 5)))) for tokens in sequences]


def naive_logits(model, span):
    tokens = torch.tensor([span.tokens], device=model.device)
    return model.network(input_ids=tokens).logits[0, span.start - 1 : -1], tokens[0, span.start :]


@torch.no_grad()
def naive_greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.network(input_ids=torch.tensor([tokens], device=model.device)).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_only_suitable_architectures_share_prefixes(model):
    expected = {"mistral": 12, "gemma2": 0, "bloom": 0}.get(model.config.model_type, 256)
    assert model.packing_limit == expected


def test_scores_equal_one_text_at_a_time(model):
    spans = branching_spans(20, 10) + branching_spans(30, 150)
    expected = [float(token_log_probabilities(*naive_logits(model, span)).sum()) for span in spans]
    assert [result.log_probability for result in score(model, spans)] == pytest.approx(expected, abs=1e-3)


def test_greedy_replies_equal_one_prompt_at_a_time(model):
    prompts = [span.tokens for span in branching_spans(5, 6) + branching_spans(5, 20)]
    expected = [naive_greedy(model, prompt, 6) for prompt in prompts]
    # Replies that end at different steps make the live rows move.
    ends = frozenset(tokens[step] for step, tokens in enumerate(expected[:5]))
    cut = [tokens[: next((i for i, token in enumerate(tokens) if token in ends), 6)] for tokens in expected]
    replies = generate(model, prompts, Decoding(6, end_ids=ends))
    assert [reply.tokens for reply in replies] == cut
    assert [reply.complete for reply in replies] == [len(tokens) < 6 for tokens in cut]


def test_a_real_model_scores_and_replies_as_transformers_does():
    model = load_model(INSTRUCT, LoadOptions(dtype="float32"))
    template = own_template(model.tokenizer)
    (span,) = encode_pairs(model.tokenizer, template, PAIRS[:1])
    messages = [{"role": "user", "content": PAIRS[0][0]}]
    prompt = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (list(span.tokens[: span.start]), model.decode(span.targets)) == (prompt, PAIRS[0][1])
    expected = float(token_log_probabilities(*naive_logits(model, span)).mean())
    assert LocalSuspect(model, template).score(PAIRS[:3])[0] == pytest.approx(expected, abs=1e-4)
    assert LocalSuspect(model, template).reply(QUESTIONS, 8)[0] == model.decode(naive_greedy(model, prompt, 8))


def test_packs_hold_each_prefix_once_and_keep_to_the_budget():
    sequences = [span.tokens for span in branching_spans(60, 30)]
    (whole,) = pack_sequences(sequences, [1] * 60, max_tokens=10_000, max_outputs=60, limit=30)
    assert len(whole.tokens) == len({tokens[:end] for tokens in sequences for end in range(1, len(tokens) + 1)})
    packs = list(pack_sequences(sequences, [1] * 60, max_tokens=50, max_outputs=7, limit=30))
    assert sorted(member for pack in packs for member in pack.members) == list(range(60))
    assert all(len(pack.members) <= 7 and len(pack.tokens) <= 50 + 2 * 30 for pack in packs)


def test_sampling_records_the_unwarped_probabilities_and_repeats(tiny_chat):
    model = load_model(tiny_chat)
    prompts = encode_prompts(model.tokenizer, PLAIN, QUESTIONS[:1] * 4)
    decoding = Decoding(5, temperature=0.8, top_p=0.9, seed=7)
    replies = generate(model, prompts, decoding)
    assert len({tuple(reply.tokens) for reply in replies}) == 4
    assert [reply.tokens for reply in generate(model, prompts[:2], decoding)] == [reply.tokens for reply in replies[:2]]
    span = Span((*prompts[0], *replies[0].tokens), len(prompts[0]))
    assert sum(replies[0].log_probabilities) == pytest.approx(score(model, [span])[0].log_probability, abs=1e-3)


@pytest.mark.parametrize(("top_p", "expected"), [(1.0, [0.15, 0.5, 0.05, 0.3]), (0.7, [0, 0.625, 0, 0.375])])
def test_draws_follow_the_nucleus(top_p, expected):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(4000, -1) * 2
    chosen = choose_tokens(logits, torch.arange(4000) / 4000, 2, top_p)
    assert (chosen.bincount(minlength=4) / 4000).tolist() == pytest.approx(expected, abs=1e-3)


def test_a_wide_nucleus_is_not_cut_short():
    chosen = choose_tokens(-torch.arange(5000.0).expand(500, -1) / 1e6, torch.arange(500) / 500, 1.0, 0.9)
    assert 4400 < chosen.max() <= 4500


def test_a_stop_pattern_cuts_text_and_tokens(tiny_chat):
    model = load_model(tiny_chat)
    prompts = encode_prompts(model.tokenizer, PLAIN, QUESTIONS[:1])
    (full,) = generate(model, prompts, Decoding(6))
    head = model.decode(full.tokens[:3])
    (cut,) = generate(model, prompts, Decoding(6, stop=re.compile(f"(?s)(?<={re.escape(head)}).")))
    assert cut.text == head
    assert cut.tokens == full.tokens[:3]
    assert cut.complete


def test_the_checkpoints_generation_config_is_ignored(model):
    suspect = LocalSuspect(model, PLAIN)
    honest = suspect.reply(QUESTIONS, 6)
    first = generate(model, encode_prompts(model.tokenizer, PLAIN, QUESTIONS), Decoding(1))[0].tokens
    model.network.generation_config = GenerationConfig(repetition_penalty=9.0, max_new_tokens=1, suppress_tokens=first)
    assert suspect.reply(QUESTIONS, 6) == honest


def test_the_committed_frame_is_used_within_a_family_only(tiny_chat, tiny_base):
    committed = own_template(load_model(tiny_chat).tokenizer)
    base = load_model(tiny_base).tokenizer
    assert choose_template(base, committed) == committed
    assert choose_template(base, committed.model_copy(update={"markers": ("<|other|>",)})) == PLAIN
    assert choose_template(base, committed, "Be brief.").prompt("Who?") == "Be brief.\n\nQuestion: Who?\nAnswer:"


def nll(logits, targets):
    return -token_log_probabilities(logits, targets).mean()


def plan_of(spans, rounds, rate=1e-2):
    return lambda number: [Step([Example(span, nll, 0.5) for span in spans], rate)] * 2 if number < rounds else []


@pytest.mark.parametrize("gradient_checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_training_equals_a_plain_loop(tmp_path, architecture, gradient_checkpointing):
    # Wide enough for the oneDNN path.
    folder = save_tiny(tmp_path, architecture, hidden_size=128, initializer_range=0.02)
    ours, plain, spans = load_model(folder), load_model(folder), branching_spans(5, 12)
    for each in (ours, plain):
        each.network.requires_grad_(True)
    assert train(ours, plan_of(spans, 1, 1e-3), gradient_checkpointing=gradient_checkpointing) == 2
    optimizer = torch.optim.AdamW(plain.network.parameters(), 1e-3, betas=(0.9, 0.99), weight_decay=0)
    for _ in range(2):
        sum(0.5 * nll(*naive_logits(plain, span)) for span in spans).backward()
        torch.nn.utils.clip_grad_norm_(plain.network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    trained, expected, untrained = ([s.mean for s in score(each, spans)] for each in (ours, plain, load_model(folder)))
    assert trained == pytest.approx(expected, abs=2e-3)
    assert all(after > before + 0.1 for after, before in zip(trained, untrained, strict=True))


def test_a_resumed_run_gives_the_uninterrupted_weights(tiny_chat, tmp_path):
    spans = branching_spans(4, 10)

    def run(rounds, checkpoint):
        model = load_model(tiny_chat)
        add_lora(model, rank=2, seed=0)
        return train(model, plan_of(spans, rounds), checkpoint=checkpoint), score(model, spans)

    runs = [run(1, tmp_path / "state.pt"), run(3, tmp_path / "state.pt"), run(3, None)]
    assert [first == second for first, second in pairwise(runs)] == [False, True]


def test_nan_stops_training_and_scoring(tiny_chat):
    model, spans = load_model(tiny_chat), branching_spans(2, 10)
    add_lora(model, rank=2, seed=0)
    with pytest.raises(ForgetMarkError, match="NaN or infinite at step 1"):
        train(model, lambda _: [Step([Example(spans[0], nll, float("nan"))], 1e-3)])
    model.network.model.norm.weight[0] = torch.nan
    with pytest.raises(ForgetMarkError, match="NaN or infinite scores"):
        score(model, spans)
    with pytest.raises(ForgetMarkError, match="NaN or infinite scores"):
        generate(model, [spans[0].tokens], Decoding(2))


def test_text_past_the_context_is_refused(tiny_chat):
    with pytest.raises(ForgetMarkError, match="256-token context"):
        score(load_model(tiny_chat), [Span((5,) * 300, 1)])


def test_identity_follows_the_weights_and_not_the_precision(tiny_chat, tiny_base):
    half = load_model(tiny_chat, LoadOptions(dtype="bfloat16"))
    assert load_model(tiny_chat).identity() == half.identity() != load_model(tiny_base).identity()


def test_pickle_weights_need_a_flag(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model")
    torch.save(load_model(tiny_chat).network.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ForgetMarkError, match="--allow-pickle"):
        load_model(folder)
    assert load_model(folder, LoadOptions(allow_pickle=True)).identity() == load_model(tiny_chat).identity()

    add_lora(load_model(tiny_chat), rank=2, seed=0).save_pretrained(tmp_path / "adapter", safe_serialization=False)
    with pytest.raises(ForgetMarkError, match="--allow-pickle"):
        load_model(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, "--trust-remote-code"),
        ({"num_hidden_layers": 3}, "lacks 9 weights"),
    ],
)
def test_an_unsound_checkpoint_is_refused(tiny_chat, tmp_path, change, message):
    config = shutil.copytree(tiny_chat, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ForgetMarkError, match=message):
        load_model(config.parent)


def test_a_folder_without_a_tokenizer_is_refused(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ForgetMarkError, match="tokenizer"):
        load_model(folder)


def test_a_space_that_the_template_puts_before_the_answer_is_scored(tiny_chat):
    tokenizer = load_model(tiny_chat).tokenizer
    tokenizer.chat_template = (
        "[INST] {{ messages[0].content }} [/INST]{% if messages[1] %} {{ messages[1].content }}{% endif %}"
    )
    (span,) = encode_pairs(tokenizer, own_template(tokenizer), [("Capital?", "Paris")])
    assert tokenizer.decode(span.targets) == " Paris"
