# FORWARD MODULE ebpfprof.binary.elf
from ebpfprof.binary.elf import open_program as open_program  # FORWARD  # noqa  # fmt: skip  # isort: skip
