# FORWARD MODULE ebpfprof.report.summary
from ebpfprof.report.summary import FunctionKey as FunctionKey  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import function_key as function_key  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import innermost_key as innermost_key  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import self_weights as self_weights  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import Place as Place  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import place_of as place_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.summary import innermost_place as innermost_place  # FORWARD  # noqa  # fmt: skip  # isort: skip
