"""Failures that the user can do something about."""

import os


class ProfilerError(Exception):
    """Carries one short message that names the cause and the cure."""

    exit_status = 1


class UsageError(ProfilerError):
    exit_status = 2


class CommandNotFoundError(ProfilerError):
    exit_status = 127


class CommandNotRunnableError(ProfilerError):
    exit_status = 126


def reason_of(error: OSError) -> str:
    """To follow a colon in a message."""
    return (error.strerror or str(error)).lower()


def describe_internal(error: Exception) -> str:
    """Of a fault of ours that the recording outlives. Under EBPFPROF_DEBUG, with its place."""
    if os.environ.get("EBPFPROF_DEBUG"):
        import traceback  # noqa: PLC0415 - slow, and seldom needed

        calls = traceback.extract_tb(error.__traceback__)
        places = " > ".join(f"{os.path.basename(call.filename)}:{call.lineno}" for call in calls)
        return f"Internal error: {error!r} at {places}."
    return f"Internal error: {error!r}; EBPFPROF_DEBUG=1 gives details for a report."
