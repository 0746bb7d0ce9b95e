"""A profile as the bytes of a file, with the names that its format calls for."""

from collections.abc import Iterator

from ebpfprof.profile.formats import encoder_for, format_of
from ebpfprof.profile.model import Profile


def encoded(profile: Profile, path: str) -> Iterator[bytes]:
    """pprof has files and symbols to tell functions apart. The other formats have only names."""
    if format_of(path) != "pprof":
        from ebpfprof.report.unique_names import with_unique_names  # noqa: PLC0415

        profile = with_unique_names(profile)
    return encoder_for(path)(profile)


def encoded_as_shown(profile: Profile, path: str) -> Iterator[bytes]:
    """Of one that has unique names already, which a filter must not change."""
    if format_of(path) == "pprof":
        from ebpfprof.report.unique_names import with_plain_names  # noqa: PLC0415

        profile = with_plain_names(profile)
    return encoder_for(path)(profile)
