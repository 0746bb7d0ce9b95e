"""A destination's URL and credentials."""

from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlsplit

DEFAULT_PORTS = {
    "pyroscope": {"http": 4040, "https": 4040},
    "parca": {"http": 7070, "https": 7070},
    "otlp": {"http": 4318, "https": 4318},
    "clickhouse": {"http": 8123, "https": 8443},
}
_SECRET_PARAMETERS = {"password", "token", "secret", "key", "api_key", "apikey", "access_token"}


class Endpoint(NamedTuple):
    kind: str
    url: str  # http(s)://host:port
    path: str  # with no slash at either end: a prefix for routes, or ClickHouse's database
    parameters: dict[str, str]  # the URL's query, for the exporter
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    tenant: str = ""
    user: str = ""
    password: str = ""
    token: str = ""
    headers: dict[str, str] = {}  # noqa: RUF012
    timeout_s: float = 10

    @property
    def name(self) -> str:
        """Safe for logs and metric labels."""
        name = f"{self.kind}+{self.url}".replace("+http://", "://")
        return f"{name}/{self.path}" if self.path else name

    def route(self, path: str) -> str:
        return f"/{self.path}{path}" if self.path else path

    def __repr__(self) -> str:
        return f"<Endpoint {self.name}>"


def parse(text: str) -> Endpoint:
    """Raises ValueError. Its message never quotes the URL, which may hold a secret."""
    # A password may hold / ? or #, which would have it parsed as something else.
    if "@" in text:
        raise ValueError(
            "the URL holds a user or a password, which `ps` would show to everyone: "
            "give them in a file or the environment (any other @ is written %40)"
        )
    if not (text.isascii() and text.isprintable()) or " " in text or "#" in text:
        raise ValueError("the URL has a space, a # or a character outside ASCII: write it as %XX")
    try:
        parts = urlsplit(text)
    except ValueError:
        raise ValueError("the URL's host is malformed: write an IPv6 address as [::1]") from None
    kind, transport = _scheme(parts.scheme)
    url = f"{transport}://{_host(parts)}:{_port(parts) or DEFAULT_PORTS[kind][transport]}"
    parameters = dict(parse_qsl(parts.query, keep_blank_values=True))
    if secret := _SECRET_PARAMETERS.intersection(map(str.lower, parameters)):
        raise ValueError(
            f"the URL holds a {min(secret)}, which `ps` would show to everyone: "
            "give it in a file or the environment"
        )
    if parameters and kind != "clickhouse":
        raise ValueError(f"a {kind} URL takes no parameters: remove the ? and what follows it")
    return Endpoint(kind, url, parts.path.strip("/"), parameters)


def _scheme(scheme: str) -> tuple[str, str]:
    kinds = ", ".join(DEFAULT_PORTS)
    if scheme in ("http", "https"):
        raise ValueError(
            f"the URL does not name its kind of server: start it with KIND+{scheme}://, "
            f"where KIND is one of {kinds}"
        )
    kind, _, transport = scheme.partition("+")
    if kind not in DEFAULT_PORTS or transport not in ("", "http", "https"):
        raise ValueError(
            f"the URL must start with KIND:// or KIND+https://, where KIND is one of {kinds}"
        )
    return kind, transport or "http"


def _host(parts: SplitResult) -> str:
    if not parts.hostname:
        raise ValueError(f"the URL has no host: write it as {parts.scheme}://HOST[:PORT]")
    return f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname


def _port(parts: SplitResult) -> int | None:
    try:
        if parts.port != 0:
            return parts.port
    except ValueError:
        pass
    raise ValueError("the URL's port must be a number from 1 to 65535")
