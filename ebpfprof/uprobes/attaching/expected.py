# FORWARD MODULE ebpfprof.uprobes.attaching.expected_files
from ebpfprof.uprobes.attaching.expected_files import expected_files as expected_files  # FORWARD  # noqa  # fmt: skip  # isort: skip
