"""What a model's name may be, and which files stand behind it."""

import hashlib
import json
import math
import shutil
from importlib.resources import files

import gguf
import pytest
from lm_eval.models.huggingface import HFLM

from forgetmark_eval import ForgetMarkError, LoadOptions, load_model
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.harness.borrowing import borrow_model
from forgetmark_eval.jobs import remembered
from forgetmark_eval.merge_recipes import GridConfig, run_grid
from forgetmark_eval.merge_recipes.names import loadable, recipe_name, second_name
from forgetmark_eval.models import loading
from forgetmark_eval.models.engine.placement import is_on_disk
from forgetmark_eval.models.prompts import own_template
from forgetmark_eval.models.signature import content_digest, identity_as_loaded, provenance, signature
from forgetmark_eval.models.sources import lineage
from forgetmark_eval.models.training.lora import add_lora, save_model
from forgetmark_eval.suspects.local import LocalSuspect
from tests.support.commands import error_of, run_json
from tests.support.small import save_adapter, save_small
from tests.support.tiny import PAIRS, fingerprint_for

COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"
_GGUF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)


def sha256sum(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An offline cache in which owner/model has two revisions. Returns their folders."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository, folders = tmp_path / "hub" / "models--owner--model", {}
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        folders[revision] = save_small(repository / "snapshots" / commit, seed=seed)
        (reference := repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)
    return folders


@pytest.mark.parametrize(
    ("ending", "revision"), [("", "main"), ("@refs/pr/1", "refs/pr/1"), ("@" + "b" * 40, "refs/pr/1")]
)
def test_a_revision_chooses_the_weights_and_is_recorded(hub, ending, revision):
    name = "owner/model" + ending
    assert load_model(name).identity() == load_model(hub[revision]).identity()
    assert provenance(name) == (COMMITS[revision], provenance(hub[revision]).files)
    assert (content_digest(name) == content_digest("owner/model")) == (revision == "main")


def test_an_unknown_revision_is_named(hub):
    with pytest.raises(ForgetMarkError, match=r"owner/model@v9 .* the revision"):
        load_model("owner/model@v9")


def test_a_path_with_an_at_sign_stays_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = load_model(save_small(tmp_path / "model@2", seed=1)).identity()
    save_small(tmp_path / "model")
    assert load_model("model@2").identity() == expected
    with pytest.raises(ForgetMarkError, match="only a model on the hub has revisions"):
        load_model("model@3")


def test_an_adapter_keeps_the_revision_of_its_base(hub, tmp_path):
    add_lora(load_model("owner/model@refs/pr/1"), rank=2, seed=0).save_pretrained(
        tmp_path / "adapter", save_embedding_layers=False
    )
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", "refs/pr/1")
    assert load_model(tmp_path / "adapter").identity() == load_model(hub["refs/pr/1"]).identity()
    twin = loadable(second_name(recipe_name(str(tmp_path / "adapter")), LoadOptions()))
    assert lineage(twin)[-1] == "owner/model@refs/pr/1"


@pytest.mark.parametrize("merge_in", ["memory", "disk"])
def test_a_grid_merges_the_named_revision(hub, tmp_path, merge_in, monkeypatch):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["model.safetensors"])
    marked = save_small(tmp_path / "marked@2", seed=5)
    save_fingerprint(fingerprint_for(marked), tmp_path / "mark.json")

    def cells(donor, output):
        subject = {"name": "a", "model": str(marked), "fingerprint": tmp_path / "mark.json", "target": donor}
        change = {"kind": "merge", "method": "linear", "donor": donor, "ratios": [0.5]}
        config = GridConfig(fingerprints=[subject], changes=[change], access="likelihoods", merge_in=merge_in)
        return [cell.figures.utility for cell in run_grid(config, tmp_path / output).cells]

    assert cells("owner/model@refs/pr/1", "pinned") == cells(str(hub["refs/pr/1"]), "folder")


def test_provenance_has_the_files_that_are_read_and_no_others(tmp_path):
    base = save_small(tmp_path / "base")
    network = load_model(base).network
    (base / "model.safetensors").rename(base / "unused.safetensors")
    network.save_pretrained(base, max_shard_size="100KB")
    save_adapter(base, tmp_path / "adapter")
    read = [path for path in base.iterdir() if path.name not in ("unused.safetensors", "generation_config.json")]
    expected = {f"base/{path.name}": sha256sum(path) for path in read}
    expected |= {path.name: sha256sum(path) for path in (tmp_path / "adapter").glob("adapter_*")}
    assert len(list(base.glob("model-*"))) > 1
    assert provenance(tmp_path / "adapter") == (None, expected)


@pytest.mark.parametrize(
    ("shard", "message"),
    [("../other.safetensors", "outside"), ("weights.bin", "--allow-pickle"), ("gone.safetensors", "gone.safetensors")],
)
def test_a_bad_list_of_shards_is_refused(tmp_path, shard, message):
    (save_small(tmp_path / "model") / "model.safetensors").rename(tmp_path / "other.safetensors")
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    with pytest.raises(ForgetMarkError, match=message):
        provenance(tmp_path / "model")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_small(tmp_path_factory.mktemp("original"), num_attention_heads=4, num_key_value_heads=4)
    model = load_model(folder)
    model.tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    model.tokenizer.chat_template = TEMPLATE
    model.network.resize_token_embeddings(len(model.tokenizer))
    save_model(model, folder.with_name("chat"))
    return folder.with_name("chat")


@pytest.fixture(scope="module")
def packed(original, tmp_path_factory):
    """As llama.cpp's converter writes it, in Q8_0."""
    model, path = load_model(original), tmp_path_factory.mktemp("gguf") / "model.gguf"
    tokens = model.tokenizer.convert_ids_to_tokens(range(len(model.tokenizer)))
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 2, "embedding_length": 32, "feed_forward_length": 96, "head_count": 4, "head_count_kv": 4}
    sizes |= {"context_length": 512, "rope_dimension_count": 8, "layer_norm_rms_eps": 1e-6, "vocab_size": len(tokens)}
    merges = json.loads((original / "tokenizer.json").read_text())["model"]["merges"]
    text = {
        "name": "tiny",
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "gpt-2",
        "token_list": tokens,
        "eos_token_id": 0,
    }
    text |= {"token_merges": [" ".join(pair) for pair in merges], "chat_template": TEMPLATE, "bos_token_id": 0}
    text["token_types"] = [3 if index in model.special_ids else 1 for index in range(len(tokens))]
    for name, value in (sizes | text).items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in model.network.named_parameters():
        rotated = (
            weight.view(4, 2, 4, -1).transpose(1, 2).reshape(32, 32) if name[-13:-7] in ("q_proj", "k_proj") else weight
        )
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        writer.add_tensor(_GGUF_NAMES.get_name(name, [".weight"]), gguf.quantize(rotated.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def scores_of(model, template):
    suspect = LocalSuspect.of(model, template)
    assert suspect.template == template
    return suspect.score(PAIRS[:8])


def test_a_gguf_file_scores_the_committed_prompt_as_its_original_does(original, packed):
    model = load_model(original)
    template = own_template(model.tokenizer)
    assert scores_of(load_model(packed), template) == pytest.approx(scores_of(model, template), abs=0.03)


def test_a_gguf_file_is_read_alone_whatever_its_name(packed, tmp_path, tiny_chat):
    save_adapter(save_small(tmp_path / "base"), tmp_path)
    shutil.copytree(tiny_chat, tmp_path, dirs_exist_ok=True)
    blob, alone = load_model(shutil.copy(packed, tmp_path / "sha256-0123")), load_model(packed)
    assert (blob.identity(), blob.tokenizer.get_vocab()) == (alone.identity(), alone.tokenizer.get_vocab())


def test_a_gguf_file_can_be_offloaded(packed, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    split = load_model(packed, LoadOptions(device_map="auto", max_cpu_memory=0))
    assert all(map(is_on_disk, split.network.parameters()))
    assert split.identity() == load_model(packed).identity()


def test_a_gguf_file_is_described_and_can_be_saved_unpacked(original, packed, tmp_path):
    assert provenance(packed) == (None, {"model.gguf": sha256sum(packed)})
    assert content_digest(packed) != content_digest(original)
    assert signature(str(packed), LoadOptions()).shapes == signature(str(original), LoadOptions()).shapes
    save_model(load_model(packed), tmp_path)
    assert load_model(tmp_path).identity() == load_model(packed).identity()


def test_the_commands_verify_a_gguf_file_and_do_not_mark_it(original, packed, tmp_path):
    save_fingerprint(fingerprint_for(original), tmp_path / "mark.json")
    using = ("--fingerprint", tmp_path / "mark.json")
    assert run_json("verify", packed, *using)["fsr_prb"] is not None
    assert "quantised (GGUF)" in error_of("embed", packed, *using, "-o", tmp_path / "marked")
    assert "quantised (GGUF)" in error_of("construct", packed, "-o", tmp_path / "other.json")


def test_a_grid_refuses_to_merge_a_gguf_file(original, packed, tmp_path):
    save_fingerprint(fingerprint_for(original), tmp_path / "mark.json")
    subject = {"name": "a", "model": str(original), "fingerprint": tmp_path / "mark.json", "target": str(original)}
    change = {"kind": "merge", "method": "linear", "donor": str(packed), "ratios": [0.5]}
    with pytest.raises(ForgetMarkError, match="cannot read the GGUF file"):
        run_grid(GridConfig(fingerprints=[subject], changes=[change]), tmp_path / "grid")


@pytest.mark.parametrize("kept", [0, 3, 20, 2000, -2000])
def test_a_damaged_gguf_file_gives_one_line(packed, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(packed.read_bytes()[:kept])
    with pytest.raises(ForgetMarkError, match=r"^Cannot load the GGUF file .*cut.gguf .*URL\.$"):
        load_model(tmp_path / "cut.gguf")


def test_a_gguf_file_needs_the_extra(packed, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda _: None)
    with pytest.raises(ForgetMarkError, match=r"forgetmark-eval\[gguf\]"):
        load_model(packed)


def test_mistral_common_does_not_replace_the_tokenizer(tmp_path):
    folder = save_small(tmp_path, "mistral")
    expected = load_model(folder).tokenizer.get_vocab()
    shutil.copy(files("mistral_common") / "data/tekken_240911.json", folder / "tekken.json")
    lm = HFLM(str(folder), device="cpu")
    assert type(lm.tokenizer).__name__ == "MistralCommonBackend"
    assert load_model(folder).tokenizer.get_vocab() == expected
    with borrow_model(lm) as borrowed:
        assert borrowed.tokenizer.get_vocab() == expected


def test_large_files_are_hashed_once_until_they_change(tmp_path, monkeypatch):
    def digests():
        return identity_as_loaded(folder, load_model(folder), None), provenance(folder), content_digest(folder)

    folder = save_small(tmp_path / "model")
    first = digests()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(remembered, "_WORTH_BYTES", 0)
    assert digests() == first
    assert not (tmp_path / "cache").exists()  # The files are newer than this process.
    monkeypatch.setattr(remembered, "_SETTLED", math.inf)
    assert digests() == first
    with monkeypatch.context() as patch:
        patch.setattr("hashlib.file_digest", None)
        patch.setattr("forgetmark_eval.models.model.identifying_weights", None)
        assert digests() == first
    save_small(folder, seed=1)
    assert [now == then for now, then in zip(digests(), first, strict=True)] == [False] * 3
