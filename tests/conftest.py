import pytest
from hypothesis import settings
from suite_data import write_suite
from tiny import fingerprint_for, save_tiny

from forgetmark_eval.fingerprint.file import save_fingerprint

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def quick_lm_eval(monkeypatch):
    # Describing the machine runs pip, which takes seconds.
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", lambda: "")


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny_chat"))


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny_base"), chat=False, seed=1)


@pytest.fixture(scope="session")
def fingerprint(tiny_chat):
    return fingerprint_for(tiny_chat)


@pytest.fixture(scope="session")
def fingerprint_file(fingerprint, tmp_path_factory):
    path = tmp_path_factory.mktemp("fingerprint") / "fingerprint.json"
    save_fingerprint(fingerprint, path)
    return path


@pytest.fixture
def data(tmp_path, monkeypatch):
    write_suite(tmp_path / "data")
    monkeypatch.setenv("FORGETMARK_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "data"
