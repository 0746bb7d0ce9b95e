"""Any JIT compiler that writes a perf map or a jitdump. Node and .NET are dialects of this."""

from collections.abc import Callable

from ebpfprof.process.images import Image
from ebpfprof.process.space import Mapping
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.jit.dialect import Dialect
from ebpfprof.runtimes.jit.runtime import JitRuntime


def recognise(image: Image, note: Callable[[str], None]) -> Attach | None:
    return None if image.elf else _attach


def _attach(host: RuntimeContext, pid: int, mapping: Mapping) -> JitRuntime:
    return JitRuntime(host, pid, Dialect())
