# FORWARD MODULE ebpfprof.capture.targets.command
from ebpfprof.capture.targets.command import Command as Command  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.targets.command import original_environment as original_environment  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.targets.command import find_program as find_program  # FORWARD  # noqa  # fmt: skip  # isort: skip
