"""The comments and labels that have a meaning in our profiles. Files keep them: never reword."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.profile.model import Profile, Sample

# pprof does not print a comment that starts with #.
RUN = "# ebpfprof: recorded to the end of the work"
SPAN = "# ebpfprof: recorded for a span of time"
_NOTE = "ebpfprof: note: "

# As in `pprof -diff_base`, a difference has the base's samples negated, and with this label.
BASE_LABEL = ("pprof::base", "true")

# The label of heap blocks that were not seen to be freed, but do not count as in use.
SET_APART: Final = "set_apart"
EARLIER_SIZE_UNKNOWN: Final = "earlier-size-unknown"
FREE_MAY_BE_MISSED: Final = "free-may-be-missed"
NOT_FOLLOWED: Final = "not-followed"
SET_APART_MEANINGS: Final = {
    EARLIER_SIZE_UNKNOWN: "that was only resized, and whose allocation was not seen",
    FREE_MAY_BE_MISSED: "that may have been freed while events were lost",
    NOT_FOLLOWED: "in blocks that could not be followed to their frees",
}


def extent_of(profile: Profile) -> str:
    """Returns RUN or SPAN, or an empty string for the profiles of other tools."""
    return next((each for each in (RUN, SPAN) if each in profile.comments), "")


def with_extent(profile: Profile, extent: str) -> Profile:
    others = [each for each in profile.comments if each not in (RUN, SPAN)]
    return profile._replace(comments=(extent, *others))


def with_notes(profile: Profile, *sentences: str) -> Profile:
    return profile._replace(comments=(*profile.comments, *[_NOTE + each for each in sentences]))


def notes_of(profile: Profile) -> list[str]:
    """Returns the notes that every view must show: any scaling, and the losses."""
    notes = [each.removeprefix(_NOTE) for each in profile.comments if each.startswith(_NOTE)]
    return [*notes, *profile.losses.sentences()]


def is_of_base(sample: Sample) -> bool:
    return BASE_LABEL in sample.labels


def is_difference(profile: Profile) -> bool:
    return any(is_of_base(sample) for sample in profile.samples)
