# FORWARD MODULE ebpfprof.uprobes.attaching.expected_files
from ebpfprof.uprobes.attaching.expected_files import _MAX_FILES as _MAX_FILES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _MAX_WORDS as _MAX_WORDS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _MAX_LIST_BYTES as _MAX_LIST_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _LAST_RESORTS as _LAST_RESORTS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _ASSIGNMENT as _ASSIGNMENT  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _CACHED_PATH as _CACHED_PATH  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import expected_files as expected_files  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _programs as _programs  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _Search as _Search  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _in_folder as _in_folder  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _split as _split  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _needs as _needs  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.uprobes.attaching.expected_files import _read as _read  # FORWARD  # noqa  # fmt: skip  # isort: skip
