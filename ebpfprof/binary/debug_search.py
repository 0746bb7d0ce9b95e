# FORWARD MODULE ebpfprof.binary.debug_files
from ebpfprof.binary.debug_files import SYSTEM_DEBUG_DIR as SYSTEM_DEBUG_DIR  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import Place as Place  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import DebugSearch as DebugSearch  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import usual_search as usual_search  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.debug_files import build_id_path as build_id_path  # FORWARD  # noqa  # fmt: skip  # isort: skip
