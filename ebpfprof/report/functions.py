# FORWARD MODULE ebpfprof.report.weights
from ebpfprof.report.weights import FilesByFunction as FilesByFunction  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.weights import total_weight as total_weight  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.weights import FunctionWeights as FunctionWeights  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.weights import Files as Files  # FORWARD  # noqa  # fmt: skip  # isort: skip
