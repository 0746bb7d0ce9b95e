"""The label of heap blocks that were not seen to be freed, and yet do not count as in use."""

from typing import Final

SET_APART: Final = "set_apart"

EARLIER_SIZE_UNKNOWN: Final = "earlier-size-unknown"
FREE_MAY_BE_MISSED: Final = "free-may-be-missed"
NOT_FOLLOWED: Final = "not-followed"

MEANINGS: Final = {
    EARLIER_SIZE_UNKNOWN: "that was only resized, and whose allocation was not seen",
    FREE_MAY_BE_MISSED: "that may have been freed while events were lost",
    NOT_FOLLOWED: "in blocks that could not be followed to their frees",
}
