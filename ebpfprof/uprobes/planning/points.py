# FORWARD MODULE ebpfprof.uprobes.planning.trace_tables
from ebpfprof.uprobes.planning.trace_tables import PC as PC  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import RETURN_ADDRESS as RETURN_ADDRESS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import LOSS_COUNTERS as LOSS_COUNTERS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import LOSS_COUNTER_BYTES as LOSS_COUNTER_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import TracedFunction as TracedFunction  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import ValueSlot as ValueSlot  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import FunctionCopy as FunctionCopy  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import ProbePoint as ProbePoint  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import ProbedInterval as ProbedInterval  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import TraceTables as TraceTables  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.trace_tables import Traced as Traced  # FORWARD  # noqa  # fmt: skip  # isort: skip
