"""HotSpot, the virtual machine of OpenJDK."""

from collections.abc import Callable

from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.symtab import find_symbols, own_symbols
from ebpfprof.process.images import Image
from ebpfprof.process.space import Mapping
from ebpfprof.runtimes.context import Attach, RuntimeContext
from ebpfprof.runtimes.hotspot.runtime import REMEDY, HotSpot, Library
from ebpfprof.runtimes.hotspot.tables import SYMBOLS
from ebpfprof.runtimes.native_only import is_generated, native_only

_STUB_LIST = "_ZN12StubCodeDesc5_listE"  # not exported, and needed only for the names of stubs


def recognise(image: Image, note: Callable[[str], None]) -> Attach | None:
    elf = image.elf
    if elf is None:
        return None
    exported = {name: address for name, (address, _) in find_symbols(elf, SYMBOLS).items()}
    if len(exported) < len(SYMBOLS):
        return native_only(is_generated, "of all JVMs ebpfprof reads only HotSpot", REMEDY)
    if elf.machine != X86_64.elf_machine or elf.word_size != X86_64.word_size:
        cause = "Java's frames are read only on x86_64"
        return native_only(is_generated, cause, "async-profiler shows them")
    table = own_symbols(elf)
    stub_list = table.find([_STUB_LIST]).get(_STUB_LIST, (0, 0))[0] if table else 0
    library = Library(exported, stub_list)

    def attach(host: RuntimeContext, pid: int, mapping: Mapping) -> HotSpot:
        origin = mapping.origin
        return HotSpot(host, pid, library, image.load_bias(origin), origin.start, origin.end)

    return attach
