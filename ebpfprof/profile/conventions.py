"""What our profiles say of themselves in pprof's comments. Files keep these texts: never reword."""

from typing import Final

from ebpfprof.profile.model import Profile, Sample

# pprof does not print a comment that starts with #.
RUN = "# ebpfprof: recorded to the end of the work"
SPAN = "# ebpfprof: recorded for a span of time"

_NOTE = "ebpfprof: note: "


def extent_of(profile: Profile) -> str:
    """RUN or SPAN. Empty if it does not say, as profiles of other tools do not."""
    return next((each for each in (RUN, SPAN) if each in profile.comments), "")


def with_extent(profile: Profile, extent: str) -> Profile:
    others = [each for each in profile.comments if each not in (RUN, SPAN)]
    return profile._replace(comments=(extent, *others))


def with_notes(profile: Profile, *sentences: str) -> Profile:
    return profile._replace(comments=(*profile.comments, *[_NOTE + each for each in sentences]))


def notes_of(profile: Profile) -> list[str]:
    """What every view has to say beside its figures: any scaling, and the losses."""
    notes = [each.removeprefix(_NOTE) for each in profile.comments if each.startswith(_NOTE)]
    return [*notes, *profile.losses.sentences()]


# MERGED: A difference as `pprof -diff_base` makes it: the base's samples are negated, and labelled.


BASE_LABEL = ("pprof::base", "true")


def is_of_base(sample: Sample) -> bool:
    return BASE_LABEL in sample.labels


def is_difference(profile: Profile) -> bool:
    return any(map(is_of_base, profile.samples))


# MERGED: The label of heap blocks that were not seen to be freed, and yet do not count as in use.


SET_APART: Final = "set_apart"

EARLIER_SIZE_UNKNOWN: Final = "earlier-size-unknown"
FREE_MAY_BE_MISSED: Final = "free-may-be-missed"
NOT_FOLLOWED: Final = "not-followed"

SET_APART_MEANINGS: Final = {
    EARLIER_SIZE_UNKNOWN: "that was only resized, and whose allocation was not seen",
    FREE_MAY_BE_MISSED: "that may have been freed while events were lost",
    NOT_FOLLOWED: "in blocks that could not be followed to their frees",
}

MEANINGS = SET_APART_MEANINGS  # FORWARD  # noqa  # fmt: skip
