"""What an HTTP status means for a parcel, so far as servers agree."""

from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from time import time

from ebpfprof.export.dialect import RejectedError, Reply, RetryError

# By status: how often a parcel is tried. None is for as long as the spool keeps it.
Attempts = Mapping[int, int | None]
OUTAGES: Attempts = {408: None, 502: None, 503: None, 504: None}

_CHECK_URL = "check the URL"
_CHECK_CREDENTIALS = "check the credentials and the tenant"
_CURES = {401: _CHECK_CREDENTIALS, 403: _CHECK_CREDENTIALS, 404: _CHECK_URL, 405: _CHECK_URL}


def judge(reply: Reply, attempts: Attempts, words: str = "") -> None:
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
