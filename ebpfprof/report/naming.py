# FORWARD MODULE ebpfprof.report.symbolize
from ebpfprof.report.symbolize import symbolize_profile as symbolize_profile  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.symbolize import _looked_up as _looked_up  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.symbolize import _is_made_up as _is_made_up  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.symbolize import _demangled as _demangled  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.symbolize import _with_lines as _with_lines  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.symbolize import named as named  # FORWARD  # noqa  # fmt: skip  # isort: skip
