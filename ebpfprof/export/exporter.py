"""What is particular to one kind of server, and what it may ask of HTTP."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from itertools import chain
from time import time
from typing import NamedTuple, Protocol, TypeVar

from ebpfprof.profile import pprof
from ebpfprof.profile.model import Profile, Sample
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


class Exporter(Protocol):
    def pack(self, window: ProfileWindow) -> Iterable[bytes]:
        """Parcels, which are spooled and then delivered oldest first, perhaps after a restart."""

    def deliver(self, parcel: bytes, client: Client) -> None:
        """Raises RetryError or RejectedError."""


# MERGED: What an HTTP status means for a parcel, so far as servers agree.


# By status: how often a parcel is tried. None is for as long as the spool keeps it.
Attempts = Mapping[int, int | None]
OUTAGES: Attempts = {408: None, 502: None, 503: None, 504: None}

_CHECK_URL = "check the URL"
_CHECK_CREDENTIALS = "check the credentials and the tenant"
_CURES = {401: _CHECK_CREDENTIALS, 403: _CHECK_CREDENTIALS, 404: _CHECK_URL, 405: _CHECK_URL}


def check_reply(reply: Reply, attempts: Attempts, words: str = "") -> None:
    """Returns if the parcel was taken. `words` are the server's, if they are not its whole body."""
    words = words or reply.body.decode(errors="replace").strip() or "no reason given"
    if cure := _operators_mistake(reply):
        raise RetryError(f"HTTP {reply.status} ({cure}): {words}", _retry_after_s(reply))
    reason = f"HTTP {reply.status}: {words}"
    if reply.status in attempts:
        raise RetryError(reason, _retry_after_s(reply), attempts[reply.status])
    if not 200 <= reply.status < 300:
        raise RejectedError(reason)


def _operators_mistake(reply: Reply) -> str | None:
    """These say nothing against the parcel, which waits for the settings to be mended."""
    if 300 <= reply.status < 400:
        return "redirects are not followed; give the final URL"
    if reply.status < 300 and reply.headers.get("Content-Type", "").startswith("text/html"):
        return f"a web page; {_CHECK_URL}"  # a login form, or a UI that answers on every path
    if reply.status == 400 and (b"an HTTPS server" in reply.body or b"HTTPS port" in reply.body):
        return "the server expects https"  # as Go and nginx put it
    return _CURES.get(reply.status)


def _retry_after_s(reply: Reply) -> float:
    text = reply.headers.get("Retry-After", "").strip()
    if text.isascii() and text.isdigit():
        return float(text)
    # A date is on the server's clock, which ours may be far from.
    then, now = _date(text), _date(reply.headers.get("Date", "")) or time()
    return max(0, then - now)


def _date(text: str) -> float:
    try:
        return float(mktime_tz(fields)) if (fields := parsedate_tz(text)) else 0
    except (ValueError, OverflowError):
        return 0


# MERGED: Cuts a window into the parts that a server takes.


# As Pyroscope's own clients name them. Parca's UI knows the first too.
PROFILE_NAMES = {"cpu": "process_cpu", "offcpu": "off_cpu"}

# Pyroscope's limits are the tightest. Its burst of 2 MiB is shared by all of a tenant's agents.
MOST_SAMPLES = 16_000
MOST_BYTES = 1 << 20

_Key = TypeVar("_Key", bound=Hashable)


def grouped(samples: list[Sample], key: Callable[[Sample], _Key]) -> dict[_Key, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[key(sample)].append(sample)
    return groups


def service_of(sample: Sample) -> str:
    return str(dict(sample.labels).get("service") or "unknown_service")


def within_limits(
    samples: list[Sample], encode: Callable[[list[Sample]], bytes], size: Callable[[bytes], int]
) -> Iterator[bytes]:
    """Halves what is too large. A lone sample goes as it is, for the server to judge."""
    if not samples:
        return
    if len(samples) <= MOST_SAMPLES:
        encoded = encode(samples)
        if size(encoded) <= MOST_BYTES or len(samples) == 1:
            yield encoded
            return
    middle = len(samples) // 2
    yield from within_limits(samples[:middle], encode, size)
    yield from within_limits(samples[middle:], encode, size)


def as_pprof(profile: Profile, samples: list[Sample]) -> bytes:
    """Gzipped, with only the mappings that these samples use."""
    locations = dict.fromkeys(chain.from_iterable(sample.stack for sample in samples))
    mappings = [location.mapping for location in locations if location.mapping]
    return b"".join(pprof.encode(profile._replace(samples=samples, mappings=mappings)))


def unzipped_size(gzipped: bytes) -> int:
    return int.from_bytes(gzipped[-4:], "little")
