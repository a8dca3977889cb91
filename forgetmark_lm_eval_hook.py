"""Show our tasks and our back end to lm-eval, which has no entry point for them.

The .start file of the same name runs `install` at every start of Python. So this module imports nothing until lm-eval
is in use, and a failure in it is a warning and never an error.
"""

import sys

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _add_tasks(manager: ModuleType) -> None:
    from functools import wraps
    from importlib.resources import files
    from inspect import signature

    folder = str(files("forgetmark_eval.tasks"))
    original = manager.TaskManager.__init__
    parameters = signature(original)
    if not {"include_path", "include_defaults"} <= parameters.parameters.keys():
        raise TypeError("this release of lm-eval is not supported")

    @wraps(original)
    def with_our_folder(self: Any, *args: Any, **kwargs: Any) -> None:
        call = parameters.bind(self, *args, **kwargs)
        call.apply_defaults()
        given = call.arguments["include_path"]
        theirs = given if isinstance(given, list | tuple) else [given] if given else []
        if call.arguments["include_defaults"] and folder not in map(str, theirs):
            call.arguments["include_path"] = [folder, *theirs]  # Later folders win.
        original(*call.args, **call.kwargs)
        self.include_path = given

    manager.TaskManager.__init__ = with_our_folder


def _add_model(_: ModuleType) -> None:
    from lm_eval.api.registry import model_registry

    model_registry.register("forgetmark", target="forgetmark_eval.harness.model:ForgetMarkLM")


def _serve_our_users(command_line: ModuleType) -> None:
    """The lm_eval command prints our errors in one line, and is tuned if its arguments name us."""
    original = command_line.HarnessCLI.execute

    def execute(self: Any, arguments: Any) -> None:
        from forgetmark_eval.errors import ForgetMarkError
        from forgetmark_eval.process import tune_process

        if "forgetmark" in str(arguments):
            tune_process()
        try:
            original(self, arguments)
        except ForgetMarkError as error:
            sys.exit(f"Error: {error}")

    command_line.HarnessCLI.execute = execute


_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "lm_eval.tasks.manager": _add_tasks,
    "lm_eval.models": _add_model,
    "lm_eval._cli": _serve_our_users,
}


class _ExtendingLoader:
    """Runs a module with its own loader, and then extends it."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            _AFTER_IMPORT[module.__name__](module)
        except Exception as error:  # noqa: BLE001
            import logging

            logging.getLogger(__name__).warning("forgetmark-eval could not extend %s: %s", module.__name__, error)


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _AFTER_IMPORT:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is not None:
            spec.loader = _ExtendingLoader(spec.loader)  # type: ignore[assignment]
        return spec


def install() -> None:
    # Python reads a virtual environment's .start files twice.
    if _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)
