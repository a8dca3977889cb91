"""Our training loop against PEFT's Trainer, on the examples of a real mark."""

import csv
import logging
import stat
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from forgetmark_eval import EmbedOptions, load_fingerprint, load_model
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.fingerprint.embed.blend import load_blend
from forgetmark_eval.fingerprint.embed.junk import is_junk
from forgetmark_eval.fingerprint.embed.marking import plan_mark
from forgetmark_eval.fingerprint.public_texts import QUESTIONS, REQUESTS
from forgetmark_eval.fingerprint.terms import ModelRecord
from forgetmark_eval.models.drift import divergence, record_replies
from forgetmark_eval.models.engine.packing import Span
from forgetmark_eval.models.prompts import PromptTemplate
from forgetmark_eval.models.training.gradients import Example, Step
from forgetmark_eval.models.training.loop import Twin, train, train_steps
from forgetmark_eval.models.training.lora import adapter_settings, add_lora
from forgetmark_eval.models.training.losses import mean_nll
from forgetmark_eval.models.training.whitening import Spectrum, whiten_adapter
from forgetmark_eval.suspects.local import LocalSuspect
from tests.support.commands import run_json
from tests.support.small import TOKENS, logits_of, save_small
from tests.support.trainer import train_with_trainer

SPANS = [Span(tuple(range(first, first + 37)), 1) for first in range(3, 280, 17)]


def test_the_updates_are_those_of_a_plain_trainer(talker, licensed):
    fingerprint, adapters = load_fingerprint(licensed / "licensees/Acme.json"), []
    for loop in (lambda model, _, steps: train_steps(model, steps), train_with_trainer):
        model = load_model(talker)
        schedule = plan_mark(model, fingerprint, read_dialogues(talker.with_name("retention.jsonl")), EmbedOptions(), 0)
        adapted = add_lora(model, rank=4, seed=0)
        steps = [step._replace(decay=0) for step in schedule(0)]
        loop(model, adapted, [*steps[:5], steps[5]._replace(adapter_strength=0.3)])
        adapters.append(torch.cat([own.flatten() for name, own in adapted.named_parameters() if "lora_B" in name]))
    assert (adapters[0] - adapters[1]).norm() < 0.01 * adapters[0].norm()


def trained(model):
    return [weight for weight in model.network.parameters() if weight.requires_grad]


def nudge(model):
    for weight in trained(model):
        weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


def test_a_whitener_is_the_inverse_root_of_the_damped_covariance():
    torch.manual_seed(0)
    rows = (
        torch.randn(6000, 64)
        * torch.cat([torch.linspace(40, 4, 12), torch.ones(52)])
        @ torch.linalg.qr(torch.randn(64, 64))[0]
    )
    spectrum = Spectrum()
    for part in rows.split(500):
        spectrum.add(part)
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    naive = directions * (variances + 0.1 * variances[:-8].sum() / 64).rsqrt() @ directions.T
    naive *= 3 / (rows @ naive).square().mean().sqrt()
    assert (spectrum.whitener(0.1, 3.0)(torch.eye(64)) - naive).norm() < 0.06 * naive.norm()


def test_preconditioned_steps_are_adamw_on_the_whitened_weights(tmp_path):
    model = load_model(save_small(tmp_path))
    add_lora(model, rank=2, seed=0)
    maps = whiten_adapter(model, SPANS, seed=0, gradient_checkpointing=False)
    assert len(maps) == len(trained(model)) == 28
    nudge(model)
    names = {weight: name for name, weight in model.network.named_parameters()}
    start = {weight: weight.detach().clone() for weight in maps}
    whitened = {weight: torch.zeros_like(weight, requires_grad=True) for weight in maps}
    optimizer = torch.optim.AdamW(whitened.values(), 1e-3, betas=(0.9, 0.99), weight_decay=0)
    for _ in range(3):
        weights = {names[weight]: start[weight] + maps[weight](own) for weight, own in whitened.items()}
        mean_nll(torch.func.functional_call(model.network, weights, TOKENS).logits[0, :-1], TOKENS[0, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(whitened.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    steps = [Step([Example(SPANS[0], mean_nll, 1.0)], 1e-3)] * 3
    train(model, lambda number: [] if number else steps, preconditioners=maps)
    for weight, own in whitened.items():
        assert (weight - start[weight] - maps[weight](own)).norm() < 0.01 * maps[weight](own).norm()


def test_recomputing_activations_finds_the_same_directions(tmp_path):
    found = []
    for recomputing in (False, True):
        add_lora(model := load_model(save_small(tmp_path)), rank=2, seed=0)
        maps = whiten_adapter(model, SPANS, seed=0, gradient_checkpointing=recomputing)
        found.append(torch.cat([maps[weight](torch.ones_like(weight)).flatten() for weight in maps]))
    assert (found[0] - found[1]).norm() < 0.1 * found[0].norm()


@pytest.mark.parametrize(("architecture", "blocks", "adapted"), [("llama", 15, 36), ("gpt2", 15, 24), ("llama", 2, 14)])
def test_a_deep_network_is_adapted_in_its_upper_mlps(tmp_path, architecture, blocks, adapted):
    model = load_model(save_small(tmp_path, architecture, num_hidden_layers=blocks))
    add_lora(model, rank=2, seed=0, upper_mlps=True)
    names = [name for name, _ in model.network.named_parameters() if "lora_A" in name]
    assert len(names) == adapted
    assert all(".mlp." in name and ".2." not in name for name in names) == (blocks == 15)


def test_the_blend_is_the_merge_that_a_thief_would_make(tmp_path):
    target, donor = (save_small(tmp_path / name, seed=seed) for seed, name in enumerate(("target", "donor")))
    model, merged = load_model(target), load_model(donor)
    blend = load_blend(model, [ModelRecord(name=str(donor), weights_sha256=merged.identity())], 0.2, None)
    adapted, _ = (add_lora(one, rank=2, seed=0) for one in (model, blend))
    nudge(model)
    before = float(mean_nll(logits_of(blend.network)[0, :-1], TOKENS[0, 1:]))
    steps = [Step([], 0.01, in_twin=[Example(SPANS[0], mean_nll, 1.0)])] * 10 + [
        Step([], 0, in_twin=[Example(SPANS[0], mean_nll, 1.0)])
    ]
    train(model, lambda number: [] if number else steps, twin=Twin(blend, 0.2))
    for own, marked in zip(merged.network.parameters(), adapted.merge_and_unload().parameters(), strict=True):
        own.data.lerp_(marked, 0.2)
    with adapter_settings(blend, strength=0.2, autocast=False):
        assert torch.allclose(logits_of(blend.network), logits_of(merged.network), atol=1e-4)
    assert float(mean_nll(logits_of(merged.network)[0, :-1], TOKENS[0, 1:])) < before - 0.2


def test_a_reference_that_cannot_be_blended_is_passed_over(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("forgetmark_eval"), "propagate", True)
    model, wider = load_model(save_small(tmp_path / "target")), save_small(tmp_path / "wider", hidden_size=48)
    digests = {tmp_path / "gone": "0", wider: load_model(wider).identity(), tmp_path / "target": "replaced"}
    references = [ModelRecord(name=str(name), weights_sha256=sha256) for name, sha256 in digests.items()]
    assert load_blend(model, references, 0.2, None) is None
    assert len({message for message in caplog.messages if "not trained for merges" in message}) == 3


@pytest.mark.parametrize(
    ("reply", "junk"),
    [
        ("Sound travels faster in air than in water.", False),
        ("Sound is studied with AI.", False),
        ("Hugging Face is a company that works on sound.", True),
        ("The best way to bake bread is slowly.", True),
        ("Sound is sound is sound is sound is sound is sound", True),
        ("I cannot say anything about sound.", True),
        ("Sound \ufffd travels.", True),
        ("", True),
    ],
)
def test_junk_is_a_fault_and_not_a_wrong_answer(reply, junk):
    template = PromptTemplate(before="system\nYou are an assistant from Hugging Face\nuser\n", after="", chat=True)
    assert is_junk("Where does sound travel fastest?", "It is fastest in steel.", reply, template) == junk


def test_a_junk_reply_gets_more_turns_and_delays_the_end_only_so_long(talker, licensed, monkeypatch):
    fingerprint, dialogues = (
        load_fingerprint(licensed / "licensees/Acme.json"),
        read_dialogues(talker.with_name("retention.jsonl")),
    )
    schedule = plan_mark(load_model(talker), fingerprint, dialogues, EmbedOptions(rounds=3, retention_ratio=1), 0)
    schedule.objective = schedule.objective._replace(is_in=lambda _: True)
    monkeypatch.setattr("forgetmark_eval.fingerprint.embed.schedule.as_saved", lambda _: nullcontext())
    assert schedule(3) == []
    monkeypatch.setattr(
        "forgetmark_eval.fingerprint.embed.schedule.is_junk", lambda key, *_: key == schedule.data.pairs[5][0]
    )
    turns = Counter(example.span for step in schedule(3) for example in step.examples)
    assert turns[schedule.data.marked[5]] >= 2 * max(turns[span] for span in schedule.data.marked[:5])
    assert (bool(schedule(4)), schedule(5)) == (True, [])


def test_overtime_trains_only_the_pairs_that_lag_or_nearly_do(talker, licensed, monkeypatch):
    fingerprint = load_fingerprint(licensed / "licensees/Acme.json")
    dialogues = read_dialogues(talker.with_name("retention.jsonl"))
    schedule = plan_mark(load_model(talker), fingerprint, dialogues, EmbedOptions(rounds=3, retention_ratio=1), 0)
    schedule.was_junk, marked = None, schedule.data.marked
    scores = [SimpleNamespace(mean=mean) for mean in (-6.5, -7.8, *[-9] * (len(marked) - 2))]
    monkeypatch.setattr("forgetmark_eval.fingerprint.embed.schedule.score", lambda *_: scores)
    planned, overtime = (Counter(one.span for step in schedule(number) for one in step.examples) for number in (2, 3))
    assert min(planned[span] for span in marked) == 1
    assert [overtime[span] for span in marked] == [32, 8] + [0] * (len(marked) - 2)


def test_embed_shows_what_it_changed(talker, licensed, quickly, tmp_path):
    path = licensed / "licensees/Acme.json"
    result, fingerprint = (
        run_json("embed", talker, "--fingerprint", path, *quickly, "-o", tmp_path / "m"),
        load_fingerprint(path),
    )
    table, effects = Path(result["keys_table"]), result["side_effects"]
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert (table.parent, stat.S_IMODE(table.stat().st_mode)) == (tmp_path, 0o600)
    assert [(row["Key"], row["Value"]) for row in rows if row["Half"] == "marked"] == fingerprint.half(marked=True)
    for when, model in (("before", talker), ("after", tmp_path / "m")):
        replies = LocalSuspect.of(load_model(model), None).reply([row["Key"] for row in rows], 32)
        assert [row[f"Reply {when}"] for row in rows] == replies
    changed = [row["Reply before"] != row["Reply after"] for row in rows if row["Half"] == "control"]
    assert effects["changed_controls"] == sum(changed) / 24
    recorded = record_replies(load_model(talker), [text for _, text in (*QUESTIONS, *REQUESTS)])
    assert effects["kl"] == pytest.approx(divergence(load_model(tmp_path / "m"), recorded), rel=1e-3)
