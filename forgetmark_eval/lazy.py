"""Export names without importing their modules, so that start-up does not wait for torch."""

import gc
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(package: str, exports: Mapping[str, list[str]]) -> Callable[[str], Any]:
    """A module-level `__getattr__` for `package`. `exports` lists the names that each submodule gives."""
    modules = {name: module for module, names in exports.items() for name in names}

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        # Imports make no garbage, and searching for it takes a fifth of their time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return getattr(import_module(f"{package}.{modules[name]}"), name)
        finally:
            if collecting:
                gc.enable()

    return load
