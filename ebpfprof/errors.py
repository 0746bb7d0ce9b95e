"""Errors that the user can fix, and the text for those that are our own bugs."""

import os

DEBUG_HINT = "EBPFPROF_DEBUG=1 gives details for a report"


class ProfilerError(Exception):
    """An error with one short message that states the cause and the remedy."""

    exit_status = 1


class UsageError(ProfilerError):
    exit_status = 2


class CommandNotFoundError(ProfilerError):
    exit_status = 127


class CommandNotRunnableError(ProfilerError):
    exit_status = 126


def reason_of(error: OSError) -> str:
    """The error's text in lower case, to follow a colon in a message."""
    return (error.strerror or str(error)).lower()


def is_debugging() -> bool:
    return bool(os.environ.get("EBPFPROF_DEBUG"))


def describe_internal(error: Exception) -> str:
    """Describes a bug that does not end the recording. EBPFPROF_DEBUG adds the call path."""
    if is_debugging():
        import traceback  # noqa: PLC0415 - slow, and seldom needed

        calls = traceback.extract_tb(error.__traceback__)
        path = " > ".join(f"{os.path.basename(call.filename)}:{call.lineno}" for call in calls)
        return f"Internal error: {error!r} at {path}."
    return f"Internal error: {error!r}; {DEBUG_HINT}."
