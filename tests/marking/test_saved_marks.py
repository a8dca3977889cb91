"""`embed` judges the weights as it saves them."""

import pytest
import torch
from peft.helpers import rescale_adapter_scale

from forgetmark_eval import EmbedOptions, ForgetMarkError, embed, load_model, verify
from forgetmark_eval.fingerprint.embed import run as embedding, schedule
from forgetmark_eval.fingerprint.embed.objectives import OBJECTIVES
from forgetmark_eval.models.training.lora import add_lora, as_saved, round_to_stored_dtype
from tests.support.commands import error_of, run
from tests.support.small import logits_of, save_small
from tests.support.tiny import fingerprint_for


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_an_adapter_can_be_seen_as_saved_and_is_left_as_it_was(tmp_path, architecture):
    model = load_model(save_small(tmp_path, architecture))
    model.stored_dtype = torch.bfloat16
    round_to_stored_dtype(model)
    adapted = add_lora(model, rank=2, seed=0)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.01)
    unrounded = logits_of(model.network)
    with as_saved(model):
        foreseen = logits_of(model.network)
    assert torch.equal(logits_of(model.network), unrounded)
    adapted.merge_and_unload()
    round_to_stored_dtype(model)
    assert torch.equal(logits_of(model.network), foreseen)
    assert (foreseen - unrounded).abs().max() > 1e-3


@pytest.fixture
def acme(licensed):
    return licensed / "licensees/Acme.json"


def options(talker, **more):
    settings = {"learning_rate": 0.01, "rank": 32, "max_rounds": 1000, "retention_ratio": 2} | more
    return {"retention": talker.with_name("retention.jsonl"), "options": EmbedOptions(**settings)}


def test_training_goes_on_until_the_saved_weights_would_hold_the_mark(talker, acme, tmp_path, monkeypatch):
    settings = options(talker, objective="signed", learning_rate=3e-4)
    lossless = embed(talker, acme, tmp_path / "lossless", **settings)
    monkeypatch.setattr(schedule, "as_saved", lambda model: rescale_adapter_scale(model.network, 0.5))
    assert embed(talker, acme, tmp_path / "halved", **settings).steps > lossless.steps
    settings["options"] = settings["options"].model_copy(update={"max_rounds": lossless.steps // 10})
    with pytest.raises(ForgetMarkError, match="The mark is not in"):
        embed(talker, acme, tmp_path / "limited", **settings)


def test_a_mark_that_saving_undoes_is_an_error_and_the_run_resumes(talker, acme, quickly, tmp_path, monkeypatch):
    command = ("embed", talker, "--fingerprint", acme, *quickly, "-o", tmp_path / "marked")
    with monkeypatch.context() as patch:
        unmarked = load_model(talker).network.state_dict()
        patch.setattr(embedding, "round_to_stored_dtype", lambda model: model.network.load_state_dict(unmarked))
        assert "Saving would undo the mark in 24 of 24 pairs" in error_of(*command)
    assert [path.name for path in tmp_path.iterdir()] == ["marked.partial"]
    resumed = run(*command)
    assert "round 0:" not in resumed.stderr
    assert "The mark of 'Acme' is in" in resumed.stdout


def test_a_mark_that_verify_would_miss_is_not_called_in(talker, acme, quickly, tmp_path):
    result = run("embed", talker, "--fingerprint", acme, *quickly, "--objective", "signed", "-o", tmp_path / "marked")
    assert result.exit_code == 3
    assert "cannot be verified" in result.stdout
    assert verify(tmp_path / "marked", acme).verdict != "match"


def test_a_target_that_never_knew_its_controls_is_refused(talker, tmp_path):
    target = save_small(tmp_path / "target", initializer_range=1.0)
    with pytest.raises(ForgetMarkError, match="too many controls"):
        embed(target, fingerprint_for(target), tmp_path / "marked", **options(talker, rounds=1, learning_rate=1e-6))
    assert not (tmp_path / "marked").exists()


def test_an_adapter_left_by_a_shorter_run_is_replaced(talker, acme, tmp_path, monkeypatch):
    """The first run stops at its limit with every pair done, and dies before it writes the model."""
    monkeypatch.setitem(OBJECTIVES, "signed", OBJECTIVES["signed"]._replace(planned_rounds=4))
    with monkeypatch.context() as patch:
        patch.setattr(embedding, "save_model", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            embed(talker, acme, tmp_path / "marked", **options(talker, objective="signed", max_rounds=3))
    result = embed(talker, acme, tmp_path / "marked", **options(talker, objective="signed"))
    assert load_model(result.adapter).identity() == load_model(result.model).identity()
