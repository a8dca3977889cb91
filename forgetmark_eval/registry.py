"""Named variants: fingerprint schemes, grid changes and unlearning mechanisms. Ours register as anybody's do."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.metadata import entry_points
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

from forgetmark_eval.errors import ForgetMarkError, first_line
from forgetmark_eval.versions import extension_version

# Names go into files and folder names, and none can be taken for a module's.
NAME = r"^[A-Za-z][A-Za-z0-9_-]{0,39}$"


@dataclass(frozen=True)
class Registry[Entry]:
    kind: str
    """Outside entries are in the entry point group forgetmark.<kind>s."""
    base: str
    """The class of the entries, as module:name."""
    shipped: Sequence[str]
    """The modules that register ours. They are imported at first use, as some need torch."""
    name_of: Callable[[Any], str] = attrgetter("name")
    of_classes: bool = False
    """Whether the entries are subclasses of `base`, and not instances."""
    _entries: dict[str, Entry] = field(default_factory=dict)

    def register(self, entry: Entry) -> Entry:
        """Make `entry` known under its name, which no other may have. Also a decorator."""
        base = resolve_name(self.base)
        if not (isinstance(entry, type) and issubclass(entry, base) if self.of_classes else isinstance(entry, base)):
            wanted = f"{base.__name__} {'subclass' if self.of_classes else 'instance'}"
            raise ForgetMarkError(f"A {self.kind} must be a {wanted}, and {entry!r:.60} is not.")
        if not isinstance(name := self.name_of(entry), str) or not re.fullmatch(NAME, name):
            raise ForgetMarkError(f"{name!r} cannot name a {self.kind}. Use up to 40 letters, digits, - and _.")
        if self._known().setdefault(name, entry) != entry:
            raise ForgetMarkError(f"Two {self.kind}s are called {name!r}. Rename one.")
        extension_version(entry)  # Reads its source now, before anyone edits it.
        return entry

    def get(self, name: str) -> Entry:
        """Ours, a registered one or an installed one. Safe for a name from a file: it is never taken for a module."""
        if name not in self._known():
            installed = entry_points(group=f"forgetmark.{self.kind}s")
            for point in installed.select(name=name):
                if (found := self.name_of(self._load(f"{point.module}:{point.attr}"))) != name:
                    raise ForgetMarkError(f"The entry point {name!r} gives a {self.kind} called {found!r}. Rename one.")
            if name not in self._entries:
                raise ForgetMarkError(
                    f"Unknown {self.kind} {name!r}. Use {', '.join(sorted({*self._entries, *installed.names}))}, "
                    f"install the package that adds it, or give the {self.kind} as MODULE:NAME."
                )
        return self._entries[name]

    def resolve(self, reference: str) -> Entry:
        """A name, or module:name, which is imported. Only for what the user wrote in a config or an option."""
        return self._load(reference) if ":" in reference else self.get(reference)

    def _load(self, reference: str) -> Entry:
        try:
            entry = resolve_name(reference)
        except (ImportError, AttributeError, ValueError) as error:
            raise ForgetMarkError(
                f"Cannot import the {self.kind} {reference}: {first_line(error)}. Install it, or set PYTHONPATH."
            ) from None
        return self.register(entry)

    def names(self) -> list[str]:
        return list(self._known())

    def _known(self) -> dict[str, Entry]:
        for module in self.shipped:
            import_module(module)
        return self._entries
