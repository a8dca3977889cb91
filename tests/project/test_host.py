"""As a library, we leave the process and lm-eval as they were, and lean on few private names."""

import gc
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lm_eval import evaluator, simple_evaluate
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalChatCompletion
from lm_eval.tasks import TaskManager
from transformers.utils.hub import cached_files

from forgetmark_eval import load_model, tasks
from forgetmark_eval.harmlessness.definitions import task_config
from forgetmark_eval.models.engine import kernels

ROOT = Path(__file__).parents[2]
SOURCE = ("forgetmark_eval", "audits", "merge_recipes", "tasks")
IMPORT_EVERYTHING = """
import gc, importlib, os, pkgutil, sys
from lm_eval import evaluator
from lm_eval.api.model import LM
state = lambda: (sys.excepthook, gc.get_threshold(), dict(vars(LM)), dict(vars(evaluator)))
before = state()
for package in ("forgetmark_eval", "forgetmark_eval.tasks", "forgetmark_eval.audits", "forgetmark_eval.merge_recipes"):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, package + "."):
        importlib.import_module(module.name)
assert state() == before
"""


def files_with(pattern):
    paths = [*ROOT.glob("forgetmark_*.py"), *(path for folder in SOURCE for path in (ROOT / folder).rglob("*.py"))]
    return [path.name for path in paths if re.search(pattern, path.read_text())]


def test_importing_changes_nothing():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True)


def test_a_run_of_our_tasks_leaves_no_trace(tiny_chat, fingerprint_file):
    def state():
        return sys.excepthook, gc.get_threshold(), dict(os.environ), dict(vars(LM)), dict(vars(evaluator))

    metadata = {"fingerprint": str(fingerprint_file)}
    manager = TaskManager(include_path=tasks.__path__[0], include_defaults=False, metadata=metadata)
    lm, before = HFLM(str(tiny_chat), device="cpu"), state()
    simple_evaluate(lm, tasks=["forgetmark_fsr", "forgetmark_fsr_blackbox"], task_manager=manager)
    assert state() == before


def test_only_command_lines_tune_the_process():
    assert files_with(r"mallopt|excepthook|set_threshold") == ["process.py"]
    assert sorted(files_with(r"import tune_process")) == ["forgetmark_lm_eval_hook.py", "group.py"]


def test_the_lm_eval_command_prints_our_errors_in_one_line(tiny_chat, tmp_path):
    command = [Path(sys.executable).with_name("lm_eval"), "--model_args", f"pretrained={tiny_chat}", "--device", "cpu"]
    command += ["--tasks", "forgetmark_fsr", "--metadata", "fingerprint=absent.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: Cannot read absent.json")
    assert "Traceback" not in done.stderr


def parameters(function):
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "name",
    [
        "mkldnn._",
        "_yaml_loader",
        "_encode_pair",
        "lm_eval._cli",
        "lm._concurrent",
        "_attn_implementation",
        "_supports_attention_backend",
        "_raise_exceptions_for",
        "_loglikelihood_tokens",
        "_model_generate",
        "_create_model",
        "_hf_hook",
        "_weight_conversions",
        "_parameters[",
        "_no_split_modules",
    ],
)
def test_a_private_name_is_used_in_one_file(name):
    assert len(files_with(r"(?<![a-z])" + re.escape(name))) == 1


@pytest.mark.skipif(not kernels._has_onednn(), reason="Needs an x86 processor.")
def test_torchs_private_product_is_a_linear_layer():
    layer, inputs = torch.nn.Linear(128, 128), torch.randn(3, 128)
    with torch.no_grad():
        fast = kernels.onednn_linears(layer, reorder=True)[layer]
        torch.testing.assert_close(fast(inputs), layer(inputs), atol=1e-4, rtol=0)


def test_lm_evals_private_names_mean_what_we_take_them_to():
    assert callable(task_config("wsc")["doc_to_text"])
    assert LocalChatCompletion(base_url="http://127.0.0.1:1", model="m", num_concurrent=3)._concurrent == 3
    assert parameters(HFLM._loglikelihood_tokens) >= {"requests", "disable_tqdm", "override_bs"}
    assert parameters(HFLM._encode_pair) == {"self", "context", "continuation"}
    assert parameters(HFLM._model_generate) >= {"context", "max_length", "stop"}
    assert "pretrained" in parameters(HFLM._create_model)


def test_transformers_private_names_mean_what_we_take_them_to(tiny_chat):
    network = load_model(tiny_chat).network
    assert "LlamaDecoderLayer" in network._no_split_modules
    assert "weight" in network.lm_head._parameters
    assert network._supports_attention_backend
    assert network.config._attn_implementation == "sdpa"
    assert parameters(cached_files) >= {
        "_raise_exceptions_for_missing_entries",
        "_raise_exceptions_for_connection_errors",
    }


def test_no_folder_has_more_than_a_dozen_modules():
    folders = {path.parent for top in (*SOURCE, "tests", "benchmarks") for path in (ROOT / top).rglob("*.py")}
    assert [folder for folder in folders if len(list(folder.glob("[!_]*.py"))) > 12] == []
