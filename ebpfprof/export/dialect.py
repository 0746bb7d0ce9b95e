"""What is particular to one kind of server, and what it may ask of HTTP."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from ebpfprof.store.window import ProfileWindow


class RetryError(Exception):
    """The parcel is kept, and sent again."""

    def __init__(self, reason: str, after_s: float = 0, most_attempts: int | None = None) -> None:
        super().__init__(reason)
        self.after_s = after_s  # at the least, if the server has said so
        self.most_attempts = most_attempts  # for an answer that may be a refusal in disguise


class RejectedError(Exception):
    """The server will never take the parcel."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Client(Protocol):
    def post(
        self,
        path: str,
        body: bytes,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
    ) -> Reply:
        """It adds credentials and the tenant. Raises RetryError if no answer comes."""


class Dialect(Protocol):
    def pack(self, window: ProfileWindow) -> Iterable[bytes]:
        """Parcels, which are spooled and then delivered oldest first, perhaps after a restart."""

    def deliver(self, parcel: bytes, client: Client) -> None:
        """Raises RetryError or RejectedError."""
