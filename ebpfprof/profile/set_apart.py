# FORWARD MODULE ebpfprof.profile.conventions
from ebpfprof.profile.conventions import SET_APART as SET_APART  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import EARLIER_SIZE_UNKNOWN as EARLIER_SIZE_UNKNOWN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import FREE_MAY_BE_MISSED as FREE_MAY_BE_MISSED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import NOT_FOLLOWED as NOT_FOLLOWED  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import SET_APART_MEANINGS as SET_APART_MEANINGS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import MEANINGS as MEANINGS  # FORWARD  # noqa  # fmt: skip  # isort: skip
