"""Build a fingerprint for a target model."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import regex

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.key_lists import MAX_KEYS, read_keys
from forgetmark_eval.files.writing import require_new
from forgetmark_eval.fingerprint.construct.candidates import KEYS_PER_MARKED_PAIR, KeySource
from forgetmark_eval.fingerprint.file import FingerprintSource, keys_beside, load_fingerprint, save_fingerprint
from forgetmark_eval.fingerprint.options import MAX_FINGERPRINTS, ConstructOptions
from forgetmark_eval.fingerprint.scheme import SCHEMES
from forgetmark_eval.fingerprint.terms import SCORES, Fingerprint, ModelRecord, Pair, Terms
from forgetmark_eval.fingerprint.tranches import Tranche, allowed_tests, tranche_sizes
from forgetmark_eval.fingerprint.verify.observation import Observation
from forgetmark_eval.fingerprint.verify.transcript import ask_pairs
from forgetmark_eval.fingerprint.verify.verdict import smallest_n
from forgetmark_eval.models.loading import ModelSource, load_model, require_model
from forgetmark_eval.models.model import LanguageModel
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.prompts import PromptTemplate
from forgetmark_eval.models.signature import identity_as_loaded
from forgetmark_eval.suspects.local import LocalSuspect
from forgetmark_eval.suspects.protocol import Sampling

SAMPLING = Sampling(count=16, tokens=8, temperature=1.0, top_logprobs=20)
_FILE_NAME = regex.compile(r"\w[\w &,.-]{0,59}")


def construct(
    target: ModelSource,
    output: Path | str | None = None,
    *,
    keys: Sequence[str] | Path | str | None = None,
    references: Sequence[ModelSource] = (),
    succeeds: FingerprintSource | None = None,
    options: ConstructOptions | None = None,
    load: LoadOptions | None = None,
) -> Fingerprint:
    """Sample values, select 2N pairs by Eq. 1, store their scores, and draw the split.

    Args:
        target, references: The model to mark, and public relatives that a thief might merge it with.
        output: A new file for the fingerprint.
        keys: A list or a file. Without it, the target writes a fresh pool.
        succeeds: An earlier fingerprint. Its licensee is kept, and the keys of all in its folder or ours are avoided.
        options, load: The scheme, N and threshold; the device and precision.
    """
    path, licensee, spent = None if output is None else Path(output), None, []
    options = options or ConstructOptions()
    SCHEMES.resolve(options.scheme)  # Imports it, as `succeeds` may be of that scheme.
    if succeeds is not None:
        (old := load_fingerprint(succeeds)).require_whole()
        licensee, spent = old.licensee, [*(key for key, _ in old.pairs), *keys_beside(old.path, path)]
    return _construct_all(target, {licensee: path}, keys, references, options, load, spent)[0]


def construct_licensees(
    target: ModelSource,
    licensees: Sequence[str],
    folder: Path | str,
    *,
    keys: Sequence[str] | Path | str | None = None,
    references: Sequence[ModelSource] = (),
    options: ConstructOptions | None = None,
    load: LoadOptions | None = None,
) -> dict[str, Fingerprint]:
    """As `construct`, with `folder`/NAME.json for each of `licensees`. No two share a key, so none spends another."""
    names = [licensees] if isinstance(licensees, str) else list(licensees)
    if not 0 < len(names) <= MAX_FINGERPRINTS or len({name.casefold() for name in names}) < len(names):
        raise ForgetMarkError(f"Name 1 to {MAX_FINGERPRINTS:,} licensees, each of them once.")
    if unfit := [name for name in names if not _FILE_NAME.fullmatch(name)]:
        raise ForgetMarkError(
            f"{unfit[0]!r} cannot name a file. Use up to 60 letters, digits, spaces and the signs & , . -"
        )
    paths = {name: Path(folder, f"{name}.json") for name in names}
    spent = keys_beside(paths[names[0]])
    made = _construct_all(target, paths, keys, references, options or ConstructOptions(), load, spent)
    return dict(zip(names, made, strict=True))


def _construct_all(
    target: ModelSource,
    paths: Mapping[Any, Path | None],
    keys: Sequence[str] | Path | str | None,
    references: Sequence[ModelSource],
    options: ConstructOptions,
    load: LoadOptions | None,
    spent: Sequence[str],
) -> list[Fingerprint]:
    """A fingerprint for each licensee in `paths`, where None is no licensee. No key resembles one of `spent`."""
    scheme = SCHEMES.resolve(options.scheme)
    settings = scheme.settings(options, len(paths), has_keys=keys is not None)
    _require_possible(options, len(paths))
    for path in filter(None, paths.values()):
        require_new(path)
    pool = read_keys(keys) if isinstance(keys, str | Path) else keys
    for reference in references:
        require_model(reference, load)
    model = load_model(target, load)
    model.require_unrounded()
    template = LocalSuspect.of(model, None).template
    seed = secrets.randbits(128) if options.seed is None else options.seed
    nonces = [secrets.token_hex(32) for _ in paths]
    chosen = scheme.choose_pairs(KeySource(model, template, pool, spent, options, seed), nonces)
    unsplit = Fingerprint(tuple((pair.key, pair.value) for pair in chosen), marked=())
    sampling = SAMPLING if scheme.has_controls else None
    measure = partial(
        _measure, load=load, template=template, unsplit=unsplit, tokens=settings["reply_tokens"], sampling=sampling
    )
    measured = [measure(target, model)]
    del model  # One model in memory at a time.
    measured += [measure(other, load_model(other, load)) for other in references]

    records, observations = zip(*measured, strict=True)
    # An empty reply shares no word with the value.
    kinds = SCORES if sampling else SCORES[:2]
    stored = {kind: np.nan_to_num([getattr(seen, kind) for seen in observations]).T.tolist() for kind in kinds}
    pairs = [
        Pair(**candidate._asdict(), **{kind: stored[kind][place] for kind in kinds})
        for place, candidate in enumerate(chosen)
    ]
    fingerprints = []
    for place, (licensee, output) in enumerate(paths.items()):
        own = pairs[place :: len(paths)]  # Dealt in turn, so that each licensee gets equally good pairs.
        terms = Terms(
            target=records[0],
            references=records[1:],
            frame=template,
            alpha=options.alpha,
            nonce=nonces[place],
            public_source=options.public_source,
            scheme=scheme.name,
            licensee=licensee,
            sampling=sampling,
            **settings,
            **in_tranches(own) if sampling else {"pairs": own},
        )
        fingerprints.append(replace(Fingerprint.from_terms(terms), path=output))
        if output:
            save_fingerprint(fingerprints[-1], output)
    return fingerprints


def in_tranches(pairs: Sequence[Pair]) -> dict[str, Any]:
    """The pairs come best first, and are dealt so that each tranche gets equally good ones."""
    sizes = tranche_sizes(len(pairs) // 2)
    seats = sorted((turn / size, number) for number, size in enumerate(sizes) for turn in range(size))
    return {
        "pairs": [pairs[place] for place in sorted(range(len(seats)), key=lambda place: seats[place][1])],
        "tranches": [Tranche(size=size, nonce=secrets.token_hex(32)) for size in sizes],
        "tests": allowed_tests(len(sizes)),
    }


def _require_possible(options: ConstructOptions, count: int) -> None:
    if options.n < (needed := smallest_n(options.alpha / count)):
        raise ForgetMarkError(
            f"N = {options.n} is too small ever to reach a match at p <= {options.alpha:g}. Use -n {needed} or more."
        )
    if KEYS_PER_MARKED_PAIR * options.n * count > MAX_KEYS:
        raise ForgetMarkError(f"That needs more than {MAX_KEYS:,} keys. Lower -n, or name fewer licensees at a time.")


def _measure(
    source: ModelSource,
    model: LanguageModel,
    *,
    load: LoadOptions | None,
    template: PromptTemplate,
    unsplit: Fingerprint,
    tokens: int,
    sampling: Sampling | None,
) -> tuple[ModelRecord, Observation]:
    suspect = LocalSuspect.of(model, template)
    transcript = ask_pairs(suspect, unsplit.pairs, likelihoods=True, reply_tokens=tokens, sampling=sampling)
    record = ModelRecord(name=model.name, weights_sha256=identity_as_loaded(source, model, load))
    return record, Observation.of(unsplit, transcript)
