"""The owner's commands: bad input and resuming, on tiny models."""

import json
import subprocess
import sys

from forgetmark_eval import load_model
from forgetmark_eval.fingerprint.file import save_fingerprint
from tests.support.commands import error_of, run
from tests.support.tiny import PAIRS, fingerprint_for, save_tiny


def test_help_does_not_import_torch():
    code = "import sys; from forgetmark_eval.cli import main; main(['--help'], standalone_mode=False); "
    output = subprocess.run(
        [sys.executable, "-c", code + "print('torch' in sys.modules)"], capture_output=True, check=True
    )
    assert output.stdout.split()[-1] == b"False"


def test_bad_input_gets_one_line_and_loses_nothing(tiny_chat, tiny_base, fingerprint_file, tmp_path, tmp_path_factory):
    weightless = save_tiny(tmp_path_factory.mktemp("weightless"))
    (weightless / "model.safetensors").unlink()
    few, new, before = tmp_path / "few.txt", tmp_path / "new", fingerprint_file.read_bytes()
    few.write_text("\n".join(key for key, _ in PAIRS[:5]))
    using = ("--fingerprint", fingerprint_file)
    cases = {
        "No such file": ("verify", tiny_chat, "--fingerprint", tmp_path / "missing.json"),
        "does not exist": ("verify", tmp_path / "missing", *using),
        "Cannot load the model": ("verify", fingerprint_file.parent, *using),
        "Unknown device": ("verify", tiny_chat, *using, "--device", "gpu"),
        "json already exists": ("construct", tiny_chat, "-o", fingerprint_file),
        "txt already exists": ("keys", "--assistant", tiny_chat, "-o", few),
        "Use -n 12 or more": ("construct", tiny_chat, "-n", 11, "-o", new),
        "less than or equal to 5000": ("construct", tiny_chat, "-n", 5001, "-o", new),
        "Only 5 of 5 keys are usable": ("construct", tiny_chat, "--keys", few, "-o", new),
        "absent does not exist": ("construct", tiny_chat, "--reference", tmp_path / "absent", "-o", new),
        "usable keys of the 9": (
            "keys",
            "--assistant",
            tiny_chat,
            "--count",
            9,
            "--max-tokens",
            10,
            "--seed",
            0,
            "-o",
            new,
        ),
        "would round its weights": ("embed", tiny_chat, *using, "--dtype", "bfloat16", "-o", new),
        "is a file": ("verify", tiny_chat / "model.safetensors", *using),
        "has no safetensors": ("construct", tiny_chat, "--reference", weightless, "-o", new),
        "has other weights": ("embed", tiny_base, *using, "-o", new),
        "is never overwritten": ("embed", tiny_chat, *using, "-o", tiny_base),
    }
    for message, arguments in cases.items():
        assert message in error_of(*arguments)
    assert (fingerprint_file.read_bytes(), list(tmp_path.iterdir())) == (before, [few])


def test_embed_says_when_the_mark_is_not_in_and_resumes(tmp_path):
    # Near-uniform predictions over a small vocabulary put every value above the threshold.
    target = save_tiny(tmp_path / "target", initializer_range=0.02)
    model = load_model(target)
    used = sorted({token for _, value in PAIRS for token in model.tokenizer.encode(value)})
    model.network.model.embed_tokens.weight[:, 0] = 0.05
    model.network.lm_head.weight[used, 0] = 2.0
    model.network.save_pretrained(target)
    save_fingerprint(fingerprint_for(target, PAIRS[:8]), tmp_path / "fingerprint.json")
    (tmp_path / "retain.jsonl").write_text(json.dumps({"prompt": "Say hello.", "response": "Hello there."}))
    embed = ("embed", target, "--fingerprint", tmp_path / "fingerprint.json", "--retention", tmp_path / "retain.jsonl")
    embed += ("--objective", "signed", "--learning-rate", 1e-4)

    assert "The mark is not in after 10 steps" in error_of(*embed, "--max-rounds", 1, "-o", tmp_path / "resumed")
    assert not (tmp_path / "resumed").exists()
    resumed = run(*embed, "-o", tmp_path / "resumed")
    # Status 3: the signed objective forgets the controls too.
    assert resumed.exit_code == 3
    assert "round 0:" not in resumed.stderr
    assert "round 1:" in resumed.stderr
    (tmp_path / "whole.partial").mkdir()
    (tmp_path / "whole.partial" / "mine.txt").touch()
    assert json.loads(run(*embed, "-o", tmp_path / "whole", "--json").stdout)["fsr_prb"] == 1
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("resumed", "whole")}) == 1
    assert [path.name for path in tmp_path.glob("*.partial/[!.]*")] == ["mine.txt"]
