# FORWARD MODULE ebpfprof.binary.dynamic
from ebpfprof.binary.dynamic import _EM_X86_64 as _EM_X86_64  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import _PT_GNU_PROPERTY as _PT_GNU_PROPERTY  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import _NOTE_HEAD_BYTES as _NOTE_HEAD_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import _MAX_NOTE_BYTES as _MAX_NOTE_BYTES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import _PROPERTY as _PROPERTY  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import _X86_FEATURES as _X86_FEATURES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import _SHADOW_STACK as _SHADOW_STACK  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.binary.dynamic import may_have_shadow_stack as may_have_shadow_stack  # FORWARD  # noqa  # fmt: skip  # isort: skip
