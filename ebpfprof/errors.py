"""Failures that the user can do something about."""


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
