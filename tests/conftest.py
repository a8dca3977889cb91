import contextlib
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

from forgetmark_eval.fingerprint.file import save_fingerprint
from tests.support.commands import LICENSEES, run_json, seeded_nonces
from tests.support.servers import MARK, TOKEN, serving
from tests.support.suite_data import write_suite
from tests.support.talker import keys, save_talker
from tests.support.tiny import fingerprint_for, save_tiny

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# Workers, and the programs that they start, share the cores.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, os.cpu_count() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def pytest_collection_modifyitems(items):
    """The longest file starts first."""
    items.sort(key=lambda item: item.path.name != "test_real_model.py")


@pytest.fixture(autouse=True)
def quick_lm_eval(monkeypatch):
    # Describing the machine runs pip, which takes seconds.
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", lambda: "")


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session", autouse=True)
def root(tmp_path_factory):
    """The folder that all workers share, and the working directory."""
    folder = tmp_path_factory.getbasetemp()
    with contextlib.chdir(folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder):
        yield Path.cwd()


@pytest.fixture(scope="session")
def tiny_chat(once):
    return once("tiny_chat", save_tiny)


@pytest.fixture(scope="session")
def tiny_base(once):
    return once("tiny_base", lambda folder: save_tiny(folder, chat=False, seed=1))


@pytest.fixture(scope="session")
def fingerprint(tiny_chat):
    return fingerprint_for(tiny_chat)


@pytest.fixture(scope="session")
def fingerprint_file(fingerprint, tmp_path_factory):
    path = tmp_path_factory.mktemp("fingerprint") / "fingerprint.json"
    save_fingerprint(fingerprint, path)
    return path


@pytest.fixture(scope="session")
def once(root):
    """Fill a folder once for all workers."""

    def filled(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.done").exists():
                (root / name).mkdir()
                fill(root / name)
                (root / f"{name}.done").touch()
        return root / name

    return filled


@pytest.fixture(scope="session")
def talker(once):
    return once("talker", save_talker) / "model"


@pytest.fixture(scope="session")
def quickly(talker):
    """Options of embed that suit the talker."""
    retention = ("--retention", talker.with_name("retention.jsonl"), "--retention-ratio", 2)
    return *retention, "--learning-rate", 0.01, "--rank", 32, "--max-rounds", 1000


@pytest.fixture(scope="session")
def licensed(talker, quickly, once):
    """A folder with three fingerprints in `licensees`, and a marked copy under each name."""

    def fill(folder):
        (folder / "keys.txt").write_text("\n".join(keys(200)), encoding="utf-8")
        named = [part for name in LICENSEES for part in ("--licensee", name)]
        small = ("--keys", folder / "keys.txt", "-n", 24, "--reply-tokens", 12, "--seed", 0)
        with seeded_nonces():
            run_json("construct", talker, *small, *named, "-o", folder / "licensees")
        for name in LICENSEES:
            run_json("embed", talker, "--fingerprint", folder / f"licensees/{name}.json", *quickly, "-o", folder / name)

    return once("licensed", fill)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("FORGETMARK_API_KEY", TOKEN)
    with serving() as server:
        yield server


@pytest.fixture
def command(server, tmp_path):
    """Verifies `server`."""
    save_fingerprint(MARK, tmp_path / "mark.json")
    return "verify", server.url, "--fingerprint", tmp_path / "mark.json", "--api-model", "m", "--yes"


@pytest.fixture
def data(tmp_path, monkeypatch):
    write_suite(tmp_path / "data")
    monkeypatch.setenv("FORGETMARK_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "data"
