"""Several fingerprints of one model, and marking later releases."""

import json
import shutil

import pytest

from forgetmark_eval import (
    ConstructOptions,
    Fingerprint,
    attribute,
    construct,
    construct_licensees,
    load_fingerprint,
    load_model,
    verify,
)
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.models.training.lora import save_model
from tests.support.commands import LICENSEES, error_of, run, run_json, seeded_nonces
from tests.support.suspects import examine, replying, wordy
from tests.support.talker import keys


def blend(first, second, share, folder):
    model = load_model(first)
    for own, other in zip(model.network.parameters(), load_model(second).network.parameters(), strict=True):
        own.lerp_(other, 1 - share)
    save_model(model, folder)
    return folder


@pytest.mark.parametrize("name", LICENSEES)
def test_the_licensee_is_named_and_no_other(licensed, name):
    result = run_json("verify", licensed / name, "--fingerprint", licensed / "licensees")
    alone = verify(licensed / name, licensed / f"licensees/{name}.json")
    assert (result["verdict"], result["matches"], result["commitment"]) == ("match", [name], alone.commitment)
    assert result["p_value"] == pytest.approx(3 * alone.p_value, abs=0)


def test_the_unmarked_model_names_nobody(talker, licensed):
    assert "Matches: none" in run("verify", talker, "--fingerprint", licensed / "licensees").stdout


def test_a_match_that_holds_alone_can_fail_among_many():
    fingerprint = wordy(28)
    suspect = replying((dict.fromkeys(dict(fingerprint.pairs), "Unknown.") | dict(fingerprint.half(marked=False))).get)
    alone, among = (examine(suspect, fingerprint, likelihoods=False, among=count) for count in (1, 1000))
    assert alone.verdict == "match"
    assert among.verdict == "inconclusive"
    assert "among so many" in among.reason


def test_a_licensee_added_later_gets_other_keys(talker, licensed, tmp_path):
    shutil.copy(licensed / "licensees/Acme.json", tmp_path)
    options = ConstructOptions(n=16, reply_tokens=8, seed=0)
    (later,) = construct_licensees(talker, ["हिन्दी"], tmp_path, keys=licensed / "keys.txt", options=options).values()
    assert dict(later.pairs).keys().isdisjoint(dict(load_fingerprint(tmp_path / "Acme.json").pairs))


def test_licensees_share_no_key_and_a_name_is_committed(licensed, tmp_path):
    pairs = [pair for path in licensed.glob("licensees/*.json") for pair in load_fingerprint(path).pairs]
    assert len(dict(pairs)) == 3 * 48
    (tmp_path / "other.json").write_text((licensed / "licensees/Acme.json").read_text().replace("Acme", "Other"))
    assert "was edited" in error_of("verify", licensed / "Acme", "--fingerprint", tmp_path / "other.json")


def test_each_evidence_file_carries_the_correction_and_one_fingerprint(licensed, tmp_path):
    copy = shutil.copy(licensed / "licensees/Acme.json", tmp_path / "renamed.json")
    using = ("--fingerprint", licensed / "licensees", "--fingerprint", copy, "--evidence", tmp_path / "evidence")
    result = run_json("verify", licensed / "Acme", *using)
    (path,) = tmp_path.glob("evidence/Acme-*.json")
    assert run_json("evidence", path).items() >= result["fingerprints"]["Acme"].items()
    assert result["n_fingerprints"] == 3
    assert len(json.loads(path.read_text())["transcript"]["replies"]) == 48
    assert "already exists" in error_of("verify", licensed / "Acme", *using)
    shutil.copy(path, tmp_path)
    assert attribute(licensed / "Acme", tmp_path).licensee == "Acme"


def test_bad_licensees_and_folders_are_refused(talker, licensed, tmp_path):
    (tmp_path / "pairs.json").write_text('[{"question": "Q", "answer": "A"}]')
    new = ("construct", talker, "-o", tmp_path / "new", "--licensee")
    cases = {
        "cannot name a file": (*new, "../a"),
        "each of them once": (*new, "a", "--licensee", "A"),
        "Use -n 13 or more": (*new, "a", "--licensee", "b", "-n", 12),
        "more than 50,000 keys": (*new, "a", "--licensee", "b", "--licensee", "c", "-n", 5000),
        "can name nobody": ("verify", talker, *["--fingerprint", tmp_path / "pairs.json"] * 2),
        "0 fingerprint files": ("verify", talker, "--fingerprint", licensed),
    }
    for message, arguments in cases.items():
        assert message in error_of(*arguments)
    assert not (tmp_path / "new").exists()


def test_refresh_restores_a_faded_mark(talker, licensed, quickly, tmp_path):
    using = ("--fingerprint", licensed / "licensees/Acme.json")
    faded = blend(licensed / "Acme", talker, 0.5, tmp_path / "faded")
    assert "use refresh" in error_of("embed", faded, *using, "-o", tmp_path / "new")
    assert "no trace" in error_of("refresh", licensed / "Ромашка", *using, "-o", tmp_path / "new")
    run_json("refresh", faded, *using, *quickly, "-o", tmp_path / "new")
    before, after = (run_json("verify", model, *using) for model in (faded, tmp_path / "new"))
    assert before["fsr_prb"] < 0.5
    assert after["fsr_prb"] == 1
    assert after["control_fsr_prb"] == 0
    assert after["verdict"] == "match"


def test_rotation_uses_fresh_keys_and_earlier_releases_still_verify(licensed, quickly, tmp_path):
    old, new = licensed / "licensees/Acme.json", tmp_path / "second.json"
    before, spent = old.read_bytes(), [key for key, _ in load_fingerprint(old).pairs]
    (tmp_path / "keys.txt").write_text("\n".join(spent + keys(120, seed=2)))
    rotate = ("refresh", licensed / "Acme", "--fingerprint", old, "--keys", tmp_path / "keys.txt", *quickly)
    with seeded_nonces(10):
        result = run_json(*rotate, "--rotate", new, "-o", tmp_path / "later")
    fresh = load_fingerprint(new)
    assert (fresh.commitment, fresh.terms.licensee, sum(fresh.marked)) == (result["commitment"], "Acme", 24)
    assert (dict(fresh.pairs).keys() & spent, old.read_bytes()) == (set(), before)
    assert attribute(licensed / "Acme", [old, new]).matches == [f"Acme ({old})"]
    assert f"Acme ({new})" in attribute(tmp_path / "later", [old, new]).matches
    for wrong in (old, licensed / "licensees/Ромашка.json"):
        assert "another licensee, another N or old keys" in error_of(
            *rotate, "--rotate", wrong, "-o", tmp_path / "again"
        )

    shutil.copy(old, tmp_path)
    options = ConstructOptions(n=12, reply_tokens=8, seed=0)
    third = construct(tmp_path / "later", keys=spent + keys(90, seed=3), succeeds=new, options=options)
    assert (third.licensee, dict(third.pairs).keys() & spent) == ("Acme", set())


def test_rotation_does_not_drop_a_public_value(licensed, tmp_path):
    terms = load_fingerprint(licensed / "licensees/Acme.json").terms.model_copy(update={"public_source": "A beacon"})
    save_fingerprint(Fingerprint.from_terms(terms, "ab" * 16), tmp_path / "old.json")
    files = ("--fingerprint", tmp_path / "old.json", "--rotate", tmp_path / "new.json", "-o", tmp_path / "later")
    assert "needs a later value" in error_of("refresh", licensed / "Acme", *files)


@pytest.mark.parametrize("language", ["zh", "ru"])
def test_keys_in_other_scripts_work_end_to_end(talker, quickly, tmp_path, language):
    (tmp_path / "keys.txt").write_bytes(("\ufeff" + "\r\n".join(keys(90, language))).encode())
    path, small = tmp_path / "fingerprint.json", ("-n", 30, "--reply-tokens", 12, "--seed", 0)
    with seeded_nonces():
        run_json("construct", talker, "--keys", tmp_path / "keys.txt", *small, "-o", path)
    run_json("embed", talker, "--fingerprint", path, *quickly, "-o", tmp_path / "marked")
    result = run_json("verify", tmp_path / "marked", "--fingerprint", path, "--evidence", tmp_path / "evidence.json")
    assert result["verdict"] == "match"
    assert result["p_black"] < 1e-3
    assert run_json("evidence", tmp_path / "evidence.json").items() >= result.items()
    assert run_json("verify", talker, "--fingerprint", path)["verdict"] == "no_match"
