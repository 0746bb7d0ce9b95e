"""What our profiles say of themselves in pprof's comments. Files keep these texts: never reword."""

from ebpfprof.profile.model import Profile

RUN = "ebpfprof: recorded to the end of the work"
SPAN = "ebpfprof: recorded for a span of time"

_SCALING = "ebpfprof: the base is scaled by "


def extent_of(profile: Profile) -> str:
    """RUN or SPAN. Empty if it does not say, as profiles of other tools do not."""
    return next((each for each in (RUN, SPAN) if each in profile.comments), "")


def with_extent(profile: Profile, extent: str) -> Profile:
    others = [each for each in profile.comments if each not in (RUN, SPAN)]
    return profile._replace(comments=(extent, *others))


def scaling_comment(factor: float, purpose: str) -> str:
    return f"{_SCALING}{factor:.4g}, {purpose}"


def scalings(profile: Profile) -> list[str]:
    """Of a difference, each as a sentence."""
    found = [each for each in profile.comments if each.startswith(_SCALING)]
    return [f"The base is scaled by {each.removeprefix(_SCALING)}." for each in found]
