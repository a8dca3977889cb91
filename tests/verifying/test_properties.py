"""Seeded properties of the statistics, the split and the files."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from forgetmark_eval import Fingerprint, ForgetMarkError, load_fingerprint
from forgetmark_eval.audits.config import Data
from forgetmark_eval.audits.data import load_dataset
from forgetmark_eval.files.configs import read_config
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.files.sheets import Sheet
from forgetmark_eval.files.tables import read_table
from forgetmark_eval.fingerprint.construct.screening import screen_keys
from forgetmark_eval.fingerprint.file import save_fingerprint
from forgetmark_eval.fingerprint.options import KeyLimits
from forgetmark_eval.fingerprint.statistics.rank_test import rank_sum_p_value, residuals, smallest_p_value
from forgetmark_eval.merge_recipes import GridConfig

TERMS = load_fingerprint(Path(__file__).parents[1] / "fixtures/fingerprint-v1.json").terms
texts = st.text(min_size=1, max_size=12)
cells = st.text(st.characters(categories=["L", "N", "P", "S"]) | st.sampled_from(' ,;"\n'), max_size=8).map(
    lambda text: f"a{text}z"
)
numbers = st.floats(-1e6, 1e6)
samples = st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=2, max_size=30)


@st.composite
def fingerprints(draw):
    rows = draw(st.lists(st.tuples(texts, texts, numbers), min_size=2, max_size=20))
    pairs = [
        TERMS.pairs[0].model_copy(update={"key": key, "value": value, "log_probabilities": (score,)})
        for key, value, score in rows
    ]
    changes = {"pairs": tuple(pairs), "nonce": draw(st.binary(min_size=32, max_size=32)).hex()}
    return Fingerprint.from_terms(TERMS.model_copy(update=changes | {"licensee": draw(st.none() | texts)}))


def arrays(sample):
    return np.array([score for score, _ in sample], float), np.array([marked for _, marked in sample])


@given(samples, st.randoms())
def test_the_p_value_depends_on_ranks_alone(sample, draws):
    scores, marked = arrays(sample)
    expected = rank_sum_p_value(scores, marked)
    draws.shuffle(sample)
    scores, marked = arrays(sample)
    assert rank_sum_p_value(np.exp(scores), marked) == pytest.approx(expected)
    assert smallest_p_value(marked) * 0.999 <= expected <= 1


@given(samples)
def test_the_two_directions_cannot_both_be_significant(sample):
    scores, marked = arrays(sample)
    assert rank_sum_p_value(scores, marked) + rank_sum_p_value(scores, ~marked) > 1


@given(st.integers(0, 2**32), st.floats(-3, 3))
def test_residuals_ignore_whatever_the_stored_scores_explain(seed, slope):
    scores, stored = np.random.default_rng(seed).normal(size=(2, 20))
    expected = residuals(scores, stored[:, None])
    assert residuals(scores + slope * stored + 1, stored[:, None]) == pytest.approx(expected, abs=1.1e-3)


@given(fingerprints())
def test_the_split_is_half_and_every_pair_is_asked_once(fingerprint):
    count = len(fingerprint.pairs)
    assert (sum(fingerprint.marked), sorted(fingerprint.query_order)) == (count // 2, list(range(count)))
    renamed = fingerprint.terms.model_copy(update={"licensee": f"{fingerprint.terms.licensee}."})
    assert Fingerprint.from_terms(renamed).commitment != fingerprint.commitment


@given(fingerprints())
def test_a_fingerprint_opens_as_it_was_saved(tmp_path_factory, fingerprint):
    save_fingerprint(fingerprint, path := tmp_path_factory.mktemp("saved") / "fingerprint.json")
    assert load_fingerprint(path) == fingerprint


@given(st.lists(cells, min_size=1, max_size=5), st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n\r\n"]))
def test_keys_survive_a_mark_and_any_line_ending(tmp_path_factory, keys, start, ending):
    path = tmp_path_factory.mktemp("keys") / "keys.jsonl"
    path.write_bytes((start + ending.join(json.dumps({"Question": key}, ensure_ascii=False) for key in keys)).encode())
    assert read_keys(path) == keys


@given(st.lists(st.tuples(cells, numbers), min_size=1, max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_a_table_reads_the_same_from_any_spreadsheet(tmp_path_factory, rows, delimiter, titled):
    text, path = io.StringIO(), tmp_path_factory.mktemp("table") / "table.csv"
    spelled = [(name, repr(score).replace(".", "," if delimiter == ";" else ".")) for name, score in rows]
    csv.writer(text, delimiter=delimiter).writerows([*[["Report"], []] * titled, ["NAME", " Score"], *spelled, []])
    path.write_bytes(text.getvalue().encode("utf-8-sig"))
    assert list(read_table(path, ["name", "score"], numbers=["score"]).itertuples(index=False)) == rows


@given(st.text(" \t\r=+-@a1\"',\n", min_size=1, max_size=5))
def test_no_text_becomes_a_formula(text):
    for (cell,) in csv.reader(io.StringIO(Sheet("", [{text: text}]).as_csv(), newline="")):
        assert not cell.lstrip().startswith(("=", "+", "-", "@"))
        assert cell.endswith(text)


@pytest.mark.parametrize("other", ["BON GRÉ", "bon gre\u0301", "ｂｏｎ gré", "bon gré."])
def test_a_label_spelled_two_ways_is_named(tmp_path, other):
    (tmp_path / "data.csv").write_text(f"text,label\na,bon gré\nb,bad\nc,{other}\n", encoding="utf-8")
    data = Data(source=str(tmp_path / "data.csv"), text="text", label="label")
    with pytest.raises(ForgetMarkError, match="Spell them alike"):
        load_dataset(data)
    mapped = data.model_copy(update={"labels": {"bon gré": "good", other: "good", "bad": "bad"}})
    assert load_dataset(mapped).labels == ("good", "bad")


@pytest.mark.parametrize(("text", "message"), [("\n", "is empty"), ("seed:\xa01\naccess: gray\n", "no-break spaces")])
def test_a_pasted_or_empty_config_names_its_fault(tmp_path, text, message):
    (tmp_path / "grid.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(ForgetMarkError, match=message):
        read_config(GridConfig, tmp_path / "grid.yaml")


def test_a_key_with_control_characters_is_dropped():
    keys = ["\x1b[32mWho wrote Emma?\x1b[0m", "Where is Lima?\x00", "What\tis\xa0tin?"]
    assert screen_keys(keys, None, KeyLimits(min_tokens=1)) == ["What is tin?"]
