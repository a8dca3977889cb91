"""The owner's whole path on a real model, from its weights and behind a real server."""

import json
import stat

import lm_eval
import pytest
from transformers import AutoModelForCausalLM

from forgetmark_eval import load_fingerprint, load_model
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.suspects.local import LocalSuspect
from tests.support.commands import run, run_json, seeded_nonces
from tests.support.llama_server import CONVERTER, SLOTS, program, serve, to_gguf
from tests.support.tiny import INSTRUCT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    keys, path = folder / "keys.jsonl", folder / "fingerprint.json"
    # Without first tokens, as through lm-eval, so few pairs cannot be relied on to reach the default threshold.
    small = ("-n", 20, "--samples", 2, "--reply-tokens", 16, "--alpha", 1e-3, "--seed", 0)
    sums = [{"prompt": f"{n} + 1?", "response": f"It is {n + 1}."} for n in range(1, 9)]
    (folder / "retention.json").write_text(json.dumps(sums))
    quickly = ("--retention", folder / "retention.json", "--rounds", 4)
    for command in (
        ("keys", "--assistant", INSTRUCT, "--count", 72, "--seed", 0, "-o", keys),
        ("construct", INSTRUCT, "--keys", keys, *small, "-o", path),
        ("embed", INSTRUCT, "--fingerprint", path, *quickly, "-o", folder / "marked"),
    ):
        with seeded_nonces():
            result = run(*command)
        assert result.exit_code == 0, result.stderr
        (folder / f"{command[0]}.log").write_text(result.output)
    return folder


def test_the_mark_is_found_and_the_target_is_cleared(folder):
    using = ("--fingerprint", folder / "fingerprint.json")
    verdict = run_json("verify", folder / "marked", *using)
    assert (verdict["verdict"], verdict["fsr_prb"], verdict["control_fsr_prb"]) == ("match", 1, 0)
    cleared = run("verify", INSTRUCT, *using, "--access", "black")
    assert cleared.exit_code == 0
    assert "Verdict: no_match" in cleared.stdout


def test_the_model_is_the_adapter_merged(folder):
    fingerprint = load_fingerprint(folder / "fingerprint.json")
    merged, adapted = (
        LocalSuspect(load_model(folder / name), fingerprint.template).score(fingerprint.pairs[:12])
        for name in ("marked", "marked-adapter")
    )
    assert merged == pytest.approx(adapted, abs=0.4)
    assert str(AutoModelForCausalLM.from_pretrained(folder / "marked").dtype) == "torch.bfloat16"
    assert not list(folder.glob("marked/adapter*"))


def test_keys_stay_secret(folder):
    keys = folder / "keys.jsonl"
    assert (len(set(read_keys(keys))), stat.S_IMODE(keys.stat().st_mode)) == (72, 0o600)
    public = b"".join(file.read_bytes() for file in (*folder.glob("marked*/*"), *folder.glob("*.log")))
    pairs = load_fingerprint(folder / "fingerprint.json").pairs[:4]
    assert not [text for pair in pairs for text in pair if text.encode() in public]


@pytest.mark.skipif(not (program("llama-server") and CONVERTER.exists()), reason="Needs llama.cpp: run make llama.")
def test_behind_llama_cpp(folder, tmp_path):
    path, evidence = folder / "fingerprint.json", tmp_path / "evidence.json"
    with serve(to_gguf(folder / "marked", "Q8_0", tmp_path / "model")) as url:
        server = ("--api-model", "m", "--yes", "--concurrency", SLOTS, "--timeout", 600)
        result = run_json("verify", url, "--fingerprint", path, *server, "--evidence", evidence)
        harness = lm_eval.simple_evaluate(
            model="local-chat-completions",
            model_args={"model": "m", "base_url": f"{url}/chat/completions", "num_concurrent": SLOTS},
            tasks=["forgetmark_fsr_blackbox"],
            metadata={"fingerprint": str(path)},
        )
    assert (result["verdict"], result["n_asked"], result["n_scored"]) == ("match", 40, 0)
    # llama.cpp answers 500 if a reply holds half a character, as a marked key's can. No control may be lost.
    replies = dict(json.loads(evidence.read_text())["transcript"]["replies"])
    assert all(replies[key] for key, _ in load_fingerprint(path).half(marked=False))
    assert result["n_replied"] >= 38
    assert result["p_samples"] < 1e-3
    assert result["p_first_tokens"] < 1e-6
    assert harness["results"]["forgetmark_fsr_blackbox"]["verdict,none"] == "match"
    assert run_json("evidence", evidence).items() >= result.items()
