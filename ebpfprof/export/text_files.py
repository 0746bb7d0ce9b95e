"""Reads the small text files that users write: settings, passwords and tokens."""

import codecs

from ebpfprof.errors import ProfilerError, UsageError, reason_of

_MAX_BYTES = 1 << 20


def read_text(path: str, error_type: type[ProfilerError] = UsageError) -> str:
    """Accepts the byte order marks and line endings that editors on any system write."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise error_type(f"cannot read {path}: {reason_of(error)}; check the path") from None
    if len(content) > _MAX_BYTES:
        raise error_type(f"{path} has over {_MAX_BYTES >> 20} MiB: is it the right file?")
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf_16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise error_type(f"{path} is not UTF-8: save it in that encoding") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_secret(
    path: str | None, variable: str | None, error_type: type[ProfilerError] = UsageError
) -> str:
    """Returns the secret in the file, or else the value of an environment variable."""
    secret = (variable or "" if path is None else read_text(path, error_type)).strip()
    if not secret.isprintable() or (path and not secret):
        raise error_type(f"{path or 'the variable'} must hold its secret alone, on one line")
    return secret
