"""How we prove who we are to an endpoint, and check who it is."""

import base64
import os
import re
import ssl

import urllib3

from ebpfprof import __version__
from ebpfprof.errors import ProfilerError
from ebpfprof.export.endpoint import Endpoint

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SHORTEST_SECRET_HEADER = 6  # blanking a value such as "1" would garble every message


def secrets(endpoint: Endpoint) -> list[bytes]:
    """In the forms in which a server may echo them, longest first."""
    found = {value for value in endpoint.headers.values() if len(value) >= _SHORTEST_SECRET_HEADER}
    proof = standing_headers(endpoint).get("Authorization", "").rpartition(" ")[2]
    found |= {endpoint.password, endpoint.token, proof}
    return sorted((os.fsencode(secret) for secret in found if secret), key=len, reverse=True)


def standing_headers(endpoint: Endpoint) -> urllib3.HTTPHeaderDict:
    headers = urllib3.HTTPHeaderDict({"User-Agent": f"ebpfprof/{__version__}"})
    if endpoint.token and (endpoint.user or endpoint.password):
        raise ProfilerError(f"{endpoint.name} has both a token and a user or password: give one")
    if endpoint.token:
        headers["Authorization"] = f"Bearer {endpoint.token}"
    elif endpoint.user or endpoint.password:
        pair = os.fsencode(f"{endpoint.user}:{endpoint.password}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    if endpoint.tenant:
        headers["X-Scope-OrgID"] = endpoint.tenant
    headers.update(endpoint.headers)
    # http.client would refuse these too, but with the secret in its message.
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise ProfilerError(
                f"{endpoint.name}: a header's name has a space, a colon or the like"
            )
        if not (value.isascii() and value.isprintable()):
            raise ProfilerError(f"{endpoint.name}: {name} must be one line of printable ASCII")
    return headers


def tls_context(endpoint: Endpoint) -> ssl.SSLContext | None:
    if not endpoint.url.startswith("https:"):
        if endpoint.ca_file or endpoint.cert_file or endpoint.key_file:
            cure = f"write {endpoint.kind}+https://"
            raise ProfilerError(f"{endpoint.name} has files for TLS, but is plain HTTP: {cure}")
        return None
    try:
        context = ssl.create_default_context(cafile=endpoint.ca_file or None)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ProfilerError(f"cannot use the CA file {endpoint.ca_file}: {cause}") from None
    if endpoint.key_file and not endpoint.cert_file:
        raise ProfilerError(f"{endpoint.name} has a key file: give its certificate too")
    if endpoint.cert_file:
        try:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(endpoint.cert_file, endpoint.key_file or None, password="")
        except OSError as error:
            files = " and ".join(filter(None, (endpoint.cert_file, endpoint.key_file)))
            wanted = "a PEM certificate and its own unencrypted key are needed"
            cause = wanted if isinstance(error, ssl.SSLError) else error.strerror
            raise ProfilerError(f"cannot use {files}: {cause}") from None
    return context
