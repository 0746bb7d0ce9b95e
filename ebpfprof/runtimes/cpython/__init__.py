"""CPython 3.8 to 3.14. BPF lists its frames (bpf/cpython.h), and they are named and placed here."""

from collections.abc import Callable

from ebpfprof.process.images import Image
from ebpfprof.process.space import Mapping
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.cpython.builds import UnknownBuildError, build_in, evaluators_in
from ebpfprof.runtimes.cpython.interpreter import Interpreter
from ebpfprof.runtimes.cpython.names import Names
from ebpfprof.runtimes.native_only import native_only

_REMEDY = "Run it on a Python that ebpfprof knows, or use py-spy"


def recognise(image: Image, note: Callable[[str], None]) -> Attach | None:
    if image.elf is None:
        return None
    try:
        build = build_in(image.elf, image.path)
    except UnknownBuildError as error:
        return native_only(evaluators_in(image.elf, image.path).covers, str(error), _REMEDY)
    if build is None:
        return None
    names = Names(build.layout)

    def attach(host: RuntimeContext, pid: int, mapping: Mapping) -> Interpreter:
        runtime = build.runtime + image.load_bias(mapping.origin)
        return Interpreter(host, pid, build, names, runtime, salt=mapping.origin.time << 22 | pid)

    return attach
