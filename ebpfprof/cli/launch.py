# FORWARD MODULE ebpfprof.session.launch
from ebpfprof.session.launch import Launch as Launch  # FORWARD  # noqa  # fmt: skip  # isort: skip
