"""Our training loop against PEFT's Trainer, on the examples of a real mark."""

import torch

from forgetmark_eval import EmbedOptions, load_fingerprint, load_model
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.fingerprint.embed.marking import plan_mark
from forgetmark_eval.models.training.loop import train_steps
from forgetmark_eval.models.training.lora import add_lora
from tests.support.trainer import train_with_trainer


def test_the_updates_are_those_of_a_plain_trainer(talker, licensed):
    fingerprint, adapters = load_fingerprint(licensed / "licensees/Acme.json"), []
    for train in (lambda model, _, steps: train_steps(model, steps), train_with_trainer):
        model = load_model(talker)
        schedule = plan_mark(model, fingerprint, read_dialogues(talker.with_name("retention.jsonl")), EmbedOptions(), 0)
        adapted = add_lora(model, rank=4, seed=0)
        steps = [step._replace(decay=0) for step in schedule(0)]
        train(model, adapted, [*steps[:5], steps[5]._replace(adapter_strength=0.3)])
        adapters.append(torch.cat([own.flatten() for name, own in adapted.named_parameters() if "lora_B" in name]))
    assert (adapters[0] - adapters[1]).norm() < 0.01 * adapters[0].norm()
