# FORWARD MODULE ebpfprof.profile.conventions
from ebpfprof.profile.conventions import RUN as RUN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import SPAN as SPAN  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import extent_of as extent_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import with_extent as with_extent  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import with_notes as with_notes  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.profile.conventions import notes_of as notes_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
