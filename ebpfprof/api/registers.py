"""Registers by name, as a sample holds them."""

from collections.abc import Mapping
from functools import cache
from struct import pack

from ebpfprof.arch.descriptor import Arch
from ebpfprof.errors import ProfilerError


def pack_registers(arch: Arch, given: Mapping[str, int] | Mapping[int, int]) -> tuple[bytes, int]:
    """Also returns SP."""
    numbers, values = _numbers_of(arch.register_names, arch.pc, arch.sp), {}
    for name, value in given.items():
        number = numbers.get(name.lower() if isinstance(name, str) else name)
        if number is None:
            known = ", ".join(names.split()[0] for names in arch.register_names)
            raise ProfilerError(f"{name!r} is no register to unwind {arch.name} by: give {known}")
        values[number] = value % 256**arch.word_size
    for number in (arch.pc, arch.sp, arch.return_register):
        if number not in values:
            name = arch.register_names[number].split()[0]
            raise ProfilerError(f"{arch.name} cannot be unwound without {name}: give that register")
    if arch.instruction_set_flag and values[arch.pc] & 1:  # as in a return address
        register, bit = arch.instruction_set_flag
        values[arch.pc] -= 1
        values[register] = values.get(register, 0) | 1 << bit
    in_order = [values.get(number, 0) for number in range(arch.register_count)]
    return pack(f"<{len(in_order)}Q", *in_order), values[arch.sp]


@cache
def _numbers_of(names: tuple[str, ...], pc: int, sp: int) -> dict[str | int, int]:
    numbers: dict[str | int, int] = {"pc": pc, "sp": sp}
    for number, aliases in enumerate(names):
        numbers |= dict.fromkeys((number, *aliases.split()), number)
    return numbers
