"""What our profiles say of themselves in pprof's comments. Files keep these texts: never reword."""

from ebpfprof.profile.model import Profile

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
