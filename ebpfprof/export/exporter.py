"""The protocol of an exporter, and the helpers that exporters share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from time import time
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from ebpfprof.profile import pprof
from ebpfprof.profile.model import Profile, Sample
from ebpfprof.store.window import ProfileWindow

if TYPE_CHECKING:
    from ebpfprof.export.client import HttpClient

# How often a batch is tried, by HTTP status. None means as long as the spool keeps it.
Attempts = Mapping[int, int | None]
OUTAGES: Attempts = {408: None, 502: None, 503: None, 504: None}
_CHECK_URL = "check the URL"
_CHECK_CREDENTIALS = "check the credentials and the tenant"
_REMEDIES = {401: _CHECK_CREDENTIALS, 403: _CHECK_CREDENTIALS, 404: _CHECK_URL, 405: _CHECK_URL}

# Pyroscope's limits are the tightest. Its burst of 2 MiB is shared by all of a tenant's agents.
MAX_SAMPLES = 16_000
MAX_BYTES = 1 << 20
_Key = TypeVar("_Key", bound=Hashable)


class RetryError(Exception):
    """The batch stays in the spool, and is sent again."""

    def __init__(self, reason: str, after_s: float = 0, max_attempts: int | None = None) -> None:
        super().__init__(reason)
        self.after_s = after_s  # the least wait that the server asked for
        self.max_attempts = max_attempts  # set if the error may be permanent


class RejectedError(Exception):
    """The server will never accept the batch."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Exporter(Protocol):
    """One server's protocol. Its constructor takes an `Endpoint`, and may raise ValueError."""

    def pack(self, window: ProfileWindow) -> Iterable[bytes]:
        """Encodes a window as batches, which may be delivered only after a restart."""

    def deliver(self, batch: bytes, client: "HttpClient") -> None:
        """Sends one batch. Raises RetryError or RejectedError."""


def check_reply(reply: Reply, attempts: Attempts, message: str = "") -> None:
    """Raises unless the batch was accepted. `message` replaces the reply's body in errors."""
    message = message or reply.body.decode(errors="backslashreplace").strip() or "no reason given"
    if remedy := _misconfiguration(reply):
        raise RetryError(f"HTTP {reply.status} ({remedy}): {message}", _retry_after_s(reply))
    reason = f"HTTP {reply.status}: {message}"
    if reply.status in attempts:
        raise RetryError(reason, _retry_after_s(reply), attempts[reply.status])
    if not 200 <= reply.status < 300:
        raise RejectedError(reason)


def _misconfiguration(reply: Reply) -> str | None:
    """Returns a remedy if the settings are at fault. The batch then waits for a reload."""
    if 300 <= reply.status < 400:
        return "redirects are not followed; give the final URL"
    if reply.status < 300 and reply.headers.get("Content-Type", "").startswith("text/html"):
        return f"a web page; {_CHECK_URL}"  # a login form, or a UI that answers on every path
    if reply.status == 400 and (b"an HTTPS server" in reply.body or b"HTTPS port" in reply.body):
        return "the server expects https"  # the messages of Go and nginx
    return _REMEDIES.get(reply.status)


def _retry_after_s(reply: Reply) -> float:
    text = reply.headers.get("Retry-After", "").strip()
    if text.isascii() and text.isdigit():
        return float(text)
    # The date is on the server's clock, which may differ from ours.
    then, now = _date(text), _date(reply.headers.get("Date", "")) or time()
    return max(0, then - now)


def _date(text: str) -> float:
    try:
        return float(mktime_tz(fields)) if (fields := parsedate_tz(text)) else 0
    except (ValueError, OverflowError):
        return 0


def grouped(samples: list[Sample], key: Callable[[Sample], _Key]) -> dict[_Key, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return groups


def service_of(sample: Sample) -> str:
    return str(dict(sample.labels).get("service") or "unknown_service")


def split_to_fit(
    samples: list[Sample], encode: Callable[[list[Sample]], bytes], size: Callable[[bytes], int]
) -> Iterator[bytes]:
    """Halves the samples until each part fits. A single sample is sent whatever its size."""
    if not samples:
        return
    if len(samples) <= MAX_SAMPLES:
        encoded = encode(samples)
        if size(encoded) <= MAX_BYTES or len(samples) == 1:
            yield encoded
            return
    middle = len(samples) // 2
    yield from split_to_fit(samples[:middle], encode, size)
    yield from split_to_fit(samples[middle:], encode, size)


def as_pprof(profile: Profile, samples: list[Sample]) -> bytes:
    """Encodes these samples as gzipped pprof, with only the mappings that they use."""
    locations = dict.fromkeys(chain.from_iterable(sample.stack for sample in samples))
    mappings = [location.mapping for location in locations if location.mapping]
    return b"".join(pprof.encode(profile._replace(samples=samples, mappings=mappings)))


def unzipped_size(gzipped: bytes) -> int:
    return int.from_bytes(gzipped[-4:], "little")
