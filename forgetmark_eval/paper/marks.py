"""Construct and embed each mark that the tables need, once."""

from functools import partial
from pathlib import Path

from forgetmark_eval.errors import ForgetMarkError
from forgetmark_eval.files.dialogues import read_dialogues
from forgetmark_eval.files.key_lists import read_keys
from forgetmark_eval.fingerprint.construct.candidates import KEYS_PER_MARKED_PAIR
from forgetmark_eval.fingerprint.construct.keys import write_keys
from forgetmark_eval.fingerprint.construct.run import construct
from forgetmark_eval.fingerprint.embed.run import embed
from forgetmark_eval.fingerprint.file import load_fingerprint
from forgetmark_eval.fingerprint.options import ConstructOptions, KeyOptions, Selection
from forgetmark_eval.fingerprint.scheme import SCHEMES
from forgetmark_eval.hashing import derive_seed, digest
from forgetmark_eval.jobs.cache import Cache
from forgetmark_eval.models.loading import load_model, require_model
from forgetmark_eval.models.options import LoadOptions
from forgetmark_eval.models.signature import content_digest
from forgetmark_eval.paper.config import MarkedModel, TablesConfig
from forgetmark_eval.versions import extension_version


class Marks:
    def __init__(self, config: TablesConfig, folder: Path, load: LoadOptions) -> None:
        # A fingerprint cannot be made again, and a mark has passed its own check.
        self.config, self.cache, self.load = config, Cache(folder.resolve(), outlasts_upgrades=True), load
        self.references = [config.donor] if config.donor else []
        any_dtype = load.model_copy(update={"dtype": "auto"})
        self.target = content_digest(config.model, any_dtype)
        self.reference_digests = [content_digest(name, any_dtype) for name in self.references]
        self.own_keys = read_keys(config.keys) if config.keys else None
        self.retention = digest(read_dialogues(config.retention) if config.retention else None)
        if config.marked:
            require_model(config.marked.model, load)
            given = load_fingerprint(config.marked.fingerprint)
            if given.scheme != "forgetmark" or sum(given.marked) != config.n:
                raise ForgetMarkError(f"{config.marked.fingerprint} is not a forgetmark fingerprint of n = {config.n}.")
            given.require_target(config.model, load_model(config.model, load).identity())

    def mark(self, scheme: str, n: int | None = None) -> MarkedModel:
        config, n = self.config, n or self.config.n
        if config.marked and (scheme, n) == ("forgetmark", config.n):
            return config.marked
        path, method = self.fingerprint(scheme, n), SCHEMES.get(scheme)
        options = config.embed if method.has_controls else config.embed.model_copy(update={"objective": "bounded"})
        # A low limit ends the plan early, and the last rounds are those that repair side effects.
        rounds = min(options.max_rounds, options.rounds or method.objective(options).planned_rounds)
        training = (self.retention, options.deciding_weights(), rounds, extension_version(method))
        inputs = (load_fingerprint(path).identity, training)
        make = partial(embed, config.model, path, retention=config.retention, options=options, load=self.load)
        return MarkedModel(fingerprint=path, model=str(self.cache.file(inputs, f"-{scheme}", make)))

    def fingerprint(self, scheme: str, n: int, selection: Selection = "entropy") -> Path:
        keys, references, options = None, [], ConstructOptions(scheme=scheme)
        if SCHEMES.get(scheme).has_controls:
            keys, references = self.own_keys or self._pool(n), self.references
            # Both ways of selecting choose from the same samples.
            options = ConstructOptions(scheme=scheme, n=n, selection=selection, seed=derive_seed(keys))
        inputs = (self.target, keys, references and self.reference_digests, options.model_dump())
        make = partial(construct, self.config.model, keys=keys, references=references, options=options, load=self.load)
        return self.cache.file(inputs, f"-{scheme}.json", make)

    def _pool(self, n: int) -> list[str]:
        options = KeyOptions(count=KEYS_PER_MARKED_PAIR * n)
        make = partial(write_keys, self.config.model, options=options, load=self.load)
        return read_keys(self.cache.file((self.target, n), "-keys.jsonl", make))
