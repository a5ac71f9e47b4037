"""The ways in which a request to a server can go wrong."""

from cuelab.core.errors import CuelabError


class Refused(CuelabError):
    """The server answered that it will not do this, so there is no use in asking again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_about_the_account(self) -> bool:
        """Or about the address. Either way, another form of request would do no better."""
        return self.status in (401, 402) or self.status < 400


class Looping(Refused):
    """Ollama threw a response away because it repeated one token, which a rollout may do."""


class RequestFailed(Exception):
    """The request may succeed if it is sent again."""

    def __init__(
        self, message: str, *, retry_after: float | None = None, rate_limited: bool = False
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # seconds that the server asked for
        self.rate_limited = rate_limited  # so the server is up, and has not restarted
