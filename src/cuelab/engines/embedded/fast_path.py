"""Try a fast path when a model is loaded, and say truthfully why it cannot be used.

Sampling and training each have a path that computes shared prefixes once, and a slower one that
works for any model. There are three reasons to fall back, and they call for different remedies:
the model's architecture, a library version that broke a private interface, or a fault that nobody
foresaw. Only the first is reported as a property of the model.
"""

import logging
from collections.abc import Callable
from typing import Literal, TypeVar

import torch

from cuelab.core.errors import CuelabError
from cuelab.engines.internals.interface import BrokenInterface, describe_error, name_and_version
from cuelab.engines.internals.transformers_internals import check_custom_attention

T = TypeVar("T")

log = logging.getLogger(__name__)


class UnsupportedModel(Exception):
    """The model does something that the fast path does not reproduce. The message says what."""


def try_fast_path(build: Callable[[], T], *, purpose: Literal["sampling", "training"]) -> T | None:
    """What `build` returns, or None after a warning that says why it failed."""
    try:
        return build()
    except (BrokenInterface, UnsupportedModel) as error:
        log.warning("%s", _explain(error, purpose))
    except (CuelabError, MemoryError, torch.OutOfMemoryError):
        raise  # the user can mend these, and should not be left on the slower path instead
    except Exception as error:
        log.debug("The check of the fast path failed.", exc_info=True)
        log.warning("%s", _explain(error, purpose))
    return None


def _explain(error: Exception, purpose: str) -> str:
    if not isinstance(error, BrokenInterface):
        # If transformers ignored cuelab's attention, every model would look unsupported.
        try:
            check_custom_attention()
        except BrokenInterface as broken:
            error = broken

    consequence = f"For now, {purpose} shares no prefixes, and is slower."
    if isinstance(error, BrokenInterface):
        return f"{error} {consequence}"
    if isinstance(error, UnsupportedModel):
        return f"This model takes the slower path in {purpose}, with no shared prefixes: {error}."
    return (
        f"cuelab's check of its fast path failed unexpectedly ({describe_error(error)}). "
        f"This may be a fault in cuelab, or a change in {name_and_version('torch')} or "
        f"{name_and_version('transformers')}. {consequence}"
    )
