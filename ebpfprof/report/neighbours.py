# FORWARD MODULE ebpfprof.report.weights
from ebpfprof.report.weights import CallersAndCallees as CallersAndCallees  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.weights import callers_and_callees as callers_and_callees  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.weights import Neighbours as Neighbours  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.weights import neighbours as neighbours  # FORWARD  # noqa  # fmt: skip  # isort: skip
