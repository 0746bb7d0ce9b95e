# FORWARD MODULE ebpfprof.capture.targets.command
from ebpfprof.capture.targets.command import CommandUser as CommandUser  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.targets.command import command_user as command_user  # FORWARD  # noqa  # fmt: skip  # isort: skip
