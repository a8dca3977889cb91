"""Send no key to another host without the owner's word, as `verify URL` asks for it."""

from typing import Any
from urllib.parse import urlsplit

from lm_eval.models.api_models import TemplateAPI

from forgetmark_eval.errors import ForgetMarkError

_THIS_HOST = ("localhost", "127.0.0.1", "::1")
# Back ends of lm-eval that call a service without showing its address.
_SERVICES = ("anthropic_llms", "ibm_watsonx_ai", "textsynth")
_AGREEMENTS = (None, "keys", "values")


def require_consent(lm: Any, agreed: object, *, sends_values: bool) -> None:
    """`agreed` is the `send` of the metadata. `values` covers the keys too."""
    if agreed not in _AGREEMENTS:
        raise ForgetMarkError("In --metadata, send must be keys or values.")
    needed = "values" if sends_values else "keys"
    if server_of(lm) not in (None, *_THIS_HOST) and agreed not in (needed, "values"):
        secrets = "every key and its value, which is enough to remove the mark" if sends_values else "every key"
        other = ", or use --tasks forgetmark_fsr_blackbox" if sends_values else ""
        raise ForgetMarkError(
            f"{type(lm).__name__} would send another host {secrets}. To agree, add send={needed} to --metadata{other}."
        )


def server_of(lm: Any) -> str | None:
    """The host that would see the keys, or the name of a back end that does not show it. None for a local model."""
    if url := getattr(lm, "base_url", None) or getattr(lm, "api_url", None):
        return urlsplit(str(url)).hostname or type(lm).__name__
    modules = {kind.__module__.rpartition(".")[2] for kind in type(lm).__mro__}
    return type(lm).__name__ if isinstance(lm, TemplateAPI) or not modules.isdisjoint(_SERVICES) else None
