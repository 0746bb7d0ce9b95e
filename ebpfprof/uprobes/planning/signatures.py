# FORWARD MODULE ebpfprof.uprobes.planning.patterns
from ebpfprof.uprobes.planning.patterns import VALUE_TYPES as VALUE_TYPES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import MAX_ARGUMENTS as MAX_ARGUMENTS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import Signature as Signature  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import Argument as Argument  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import parse_signature as parse  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import types_of as types_of  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import by_abi as by_abi  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import result_values as result_values  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import parse_signature as parse_signature  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.planning.patterns import TYPES as TYPES  # FORWARD  # noqa  # fmt: skip  # isort: skip
