"""Where a build of Ruby keeps what names its frames.

Ruby describes none of its structures, but most offsets have been the same since 3.1. The others
come from the build's code where that is simple, and otherwise from the nearest known series. Those
of classes are then checked, and corrected, in the first process. `objects` checks the type of each
object that it reads, so a wrong offset leaves a frame without a name.
"""

import re
from struct import Struct
from typing import NamedTuple

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.arch.arm64 import ARM64
from ebpfprof.arch.patterns import pattern, signed_number
from ebpfprof.arch.x86_64 import X86_64
from ebpfprof.binary.dynamic import dependencies_of
from ebpfprof.binary.elf import Elf, c_string
from ebpfprof.binary.symbols import own_symbols
from ebpfprof.runtimes.ruby.references import Bounds, References

OLDEST = (3, 1)

_PT_TLS = 7
_MAX_TLS_WORDS = 64
_MIN_INTERPRETER_BYTES = 12 << 10  # it has about 20 KiB
_MAX_RELOCATION_BYTES = 4 << 20
_RELOCATION = Struct("<QIIq")  # the slot, the type, the symbol and the addend
_X86_MODULE_ID, _X86_TLS_OFFSET, _X86_DESCRIPTOR = 16, 18, 36
_ARM64_TLS_OFFSET, _ARM64_DESCRIPTOR = 1030, 1031
_PREDEFINED_IDS = range(171, 1024)  # holds their count, with which the table of symbols starts

_ENDBR = rb"(?:\xf3\x0f\x1e\xfa)?"
_RETURNS_FIELD = pattern(rb"\x48\x8b\x87(..\0\0)\xc3")  # mov N(%rdi), %rax; ret
_LOADS_FIELD_FIRST = pattern(rb"\A" + _ENDBR + rb"\x48\x8b\x87(..\0\0)")
_ADDS_FIELD = pattern(rb"\x48\x03[\x80-\x87](..\0\0)")  # add N(%reg), %rax

_SYMBOLS = (
    *("ruby_version", "ruby_current_ec", "ruby_current_vm_ptr", "ruby_global_symbols"),
    *("rb_vm_exec", "rb_vm_exec.cold", "vm_exec_core.cold", "rb_cObject"),
    *("rb_iseq_eval", "rb_id2str", "rb_mod_name", "rb_class_attached_object"),
    "rb_shape_get_shape_by_id",
)


class UnknownBuildError(Exception):
    """The message continues "shows native frames only: "."""


class Layout(NamedTuple):
    """`struct ruby_layout` of bpf/ruby.h. Addresses are link addresses, and 0 stands for none."""

    # The thread-local variables. The GOT slot has an index into the thread's vector of modules,
    # if the size of its entries is given, and otherwise an offset from the thread pointer.
    tls_slot: int = 0
    tls_offset: int = 0
    symbols: int = 0  # the variable with the array that names IDs
    class_path_id: int = 0  # the variable with the ID of `__classpath__`, before 3.3
    vm: int = 0  # the variable that points at the VM, in 3.2
    dtv_entry_bytes: int = 0
    tls_words: int = 0  # one of them points at the execution context
    sp_register: int = 0
    frame_bytes: int = 56
    line_table: int = 112  # in the body of an instruction sequence
    embedded_text: int = 24  # in a string
    singleton_flag: int = 1 << 13
    class_path: int = 152  # in a class; 0 if it is an instance variable
    attached: int = 136  # in a singleton class
    attached_id: int = 0  # the ID of `__attached__`, before 3.3
    shapes: int = 0  # in the VM

    def packed(self) -> bytes:
        return Struct("<QqQQQ11H").pack(*self)


_WITH_VARIABLES = Layout(frame_bytes=64, singleton_flag=1 << 12, class_path=0, attached=0)
_SERIES = {
    (3, 1): _WITH_VARIABLES._replace(line_table=120, embedded_text=16, attached_id=3089),
    (3, 2): _WITH_VARIABLES._replace(attached_id=3105, shapes=376),
    (3, 3): Layout(singleton_flag=1 << 12, attached=128),
    (3, 4): Layout(attached=128),
}


class Build(NamedTuple):
    version: str
    layout: Layout
    object_class: int  # the variable with the class Object
    evaluator: list[Bounds]  # has a frame for each call from native code into Ruby
    interpreter: list[Bounds]  # the loop that it calls, and functions between the two


def read_build(elf: Elf) -> Build | None:
    """None if the file is no Ruby. Raises UnknownBuildError."""
    table = own_symbols(elf)
    symbols = table.find(_SYMBOLS) if table else {}
    if "ruby_version" not in symbols or "rb_cObject" not in symbols:
        return None
    version = c_string(elf.read_at(symbols["ruby_version"][0], 16))
    major, minor = ([int(n) for n in version.split(".") if n.isdecimal()] + [0, 0])[:2]
    if (major, minor) < OLDEST:
        raise UnknownBuildError(f"it runs Ruby {version}, and frames are read from 3.1 on")
    if elf.machine not in (X86_64.elf_machine, ARM64.elf_machine) or elf.word_size != 8:
        raise UnknownBuildError("Ruby's frames are read only on x86_64 and arm64")
    code = References(elf)
    functions = _find_evaluator(code, symbols)
    layout = _with_tls(_SERIES.get((major, minor), Layout()), elf, symbols.get("ruby_current_ec"))
    if functions is None or layout is None:
        raise UnknownBuildError(f"it runs a build of Ruby {version} that is not understood")
    layout = _with_classes(layout, elf, code, symbols)._replace(
        symbols=_find_symbol_table(elf, code, symbols), sp_register=BY_ELF_MACHINE[elf.machine].sp
    )
    evaluator, interpreter = functions[:1], functions[1:]
    evaluator += [symbols[name] for name in ["rb_vm_exec.cold"] if name in symbols]
    interpreter += [symbols[name] for name in ["vm_exec_core.cold"] if name in symbols]
    return Build(version, layout, symbols["rb_cObject"][0], evaluator, interpreter)


def _find_evaluator(code: References, symbols: dict[str, Bounds]) -> list[Bounds] | None:
    """`rb_vm_exec`, the large loop of the interpreter, and any function between the two."""
    if "rb_vm_exec" in symbols:
        candidates = [symbols["rb_vm_exec"]]
    else:
        candidates = code.callees(symbols["rb_iseq_eval"]) if "rb_iseq_eval" in symbols else []
    found: list[Bounds] | None = None
    largest = _MIN_INTERPRETER_BYTES
    for evaluator in candidates:
        callees = {
            callee: code.callees(callee) if callee[1] < _MIN_INTERPRETER_BYTES else []
            for callee in dict.fromkeys(code.callees(evaluator))
        }
        large = [each for each in callees if each[1] > _MIN_INTERPRETER_BYTES]
        indirect = [each for theirs in callees.values() for each in theirs]
        loop = max(large or indirect, key=lambda function: function[1], default=(0, 0))
        if loop[1] > largest:
            largest = loop[1]
            found = [evaluator, loop, *(each for each in callees if loop in callees[each])]
    return found


def _with_tls(layout: Layout, elf: Elf, variable: Bounds | None) -> Layout | None:
    segment = next((each for each in elf.segments if each.kind == _PT_TLS), None)
    ends = [each.address + each.size for each in elf.sections if each.name in (".tdata", ".tbss")]
    if segment is None or not ends:
        return None
    size = max(ends) - segment.address
    start, words = (variable[0], 1) if variable else (0, min(size // 8, _MAX_TLS_WORDS))
    layout = layout._replace(tls_offset=start, tls_words=words)
    dependencies, alignment = dependencies_of(elf), max(segment.alignment, 1)
    if dependencies.interpreter or not dependencies.libraries:  # a program's variables come first
        if elf.machine == ARM64.elf_machine:
            return layout._replace(tls_offset=start + max(16, alignment))
        return layout._replace(tls_offset=start + -size // alignment * alignment)
    for section in elf.sections:
        if section.name not in (".rela.dyn", ".rela.plt"):
            continue
        size = min(section.size, _MAX_RELOCATION_BYTES)
        table = elf.read(section.offset + section.size - size, size)  # relative ones come first
        for slot, kind, symbol, addend in _RELOCATION.iter_unpack(table[len(table) % 24 :]):
            if symbol:
                continue
            if kind == _X86_MODULE_ID:
                is_glibc = "libc.so.6" in dependencies.libraries
                return layout._replace(tls_slot=slot, dtv_entry_bytes=16 if is_glibc else 8)
            if kind in (_X86_DESCRIPTOR, _ARM64_DESCRIPTOR):
                return layout._replace(tls_slot=slot + 8, tls_offset=start - addend)
            if kind in (_X86_TLS_OFFSET, _ARM64_TLS_OFFSET):
                return layout._replace(tls_slot=slot, tls_offset=start - addend)
    return None


def _find_symbol_table(elf: Elf, code: References, symbols: dict[str, Bounds]) -> int:
    """`rb_id2str` compares an ID with the count of IDs, after which the table starts empty."""
    if "ruby_global_symbols" in symbols:
        return symbols["ruby_global_symbols"][0] + 16
    for address in _variables_of(code, symbols.get("rb_id2str")):
        table = elf.read_at(address, 24)
        if len(table) == 24 and int.from_bytes(table, "little") in _PREDEFINED_IDS:
            return address + 16
    return 0


def _variables_of(code: References, function: Bounds | None) -> list[int]:
    """Its own come first, and then those of callees that the compiler has not inlined."""
    functions = [function, *code.callees(function)] if function else []
    return [address for each in functions for address in code.variables(each)]


def _with_classes(layout: Layout, elf: Elf, code: References, symbols: dict[str, Bounds]) -> Layout:
    def offset_in(function: str, instruction: re.Pattern[bytes]) -> int:
        is_readable = function in symbols and elf.machine == X86_64.elf_machine
        match = instruction.search(code.code(symbols[function])) if is_readable else None
        return signed_number(match[1]) if match else 0

    if layout.class_path:
        return layout._replace(
            class_path=offset_in("rb_mod_name", _LOADS_FIELD_FIRST) or layout.class_path,
            attached=offset_in("rb_class_attached_object", _RETURNS_FIELD) or layout.attached,
        )
    variables = _variables_of(code, symbols.get("rb_mod_name"))
    zeroed = [s for s in elf.sections if s.name == ".bss"]
    ids = [v for v in variables if any(0 <= v - s.address < s.size for s in zeroed)]
    return layout._replace(
        class_path_id=ids[0] if ids else 0,
        vm=symbols.get("ruby_current_vm_ptr", (0, 0))[0],
        shapes=offset_in("rb_shape_get_shape_by_id", _ADDS_FIELD) or layout.shapes,
    )
