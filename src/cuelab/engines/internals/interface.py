"""How a changed private interface becomes an error that names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

from cuelab.core.errors import CuelabError, first_line

# What Python raises when a name has gone or a signature has changed.
_SIGNS_OF_CHANGE = (AttributeError, ImportError, TypeError)


class BrokenInterface(CuelabError):
    """The installed version of a library has changed a private interface that cuelab uses."""


def name_and_version(library: str) -> str:
    return f"{library} {import_module(library).__version__}"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


@dataclass(frozen=True, slots=True)
class PrivateInterface:
    """One thing that cuelab relies on, and that its library does not promise to keep."""

    library: str  # the name that is imported
    name: str

    def broken(self, problem: str) -> BrokenInterface:
        return BrokenInterface(
            f"{name_and_version(self.library)} broke a private interface that cuelab uses: "
            f"{self.name} ({problem}). Install an earlier {self.library} or a later cuelab."
        )

    @contextmanager
    def guard(self, *also: type[Exception]) -> Iterator[None]:
        """Report a missing name, a changed signature or any error in `also` as this interface's."""
        signs_of_change: tuple[type[Exception], ...] = (*_SIGNS_OF_CHANGE, *also)
        try:
            yield
        except CuelabError:
            raise
        except signs_of_change as error:
            raise self.broken(describe_error(error)) from error
