# FORWARD MODULE ebpfprof.session.core_dumps
from ebpfprof.session.core_dumps import forbid_core_dumps as forbid_core_dumps  # FORWARD  # noqa  # fmt: skip  # isort: skip
