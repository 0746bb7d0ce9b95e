"""As much of Linux as a static program needs: exec, and a few system calls."""

import ctypes
import errno
from struct import pack, unpack

import unicorn
from unicorn import arm_const, x86_const

from oracle.cpus import ARM, ARM64, GDT, I386, RISCV64, X86_64, segment_descriptor

PAGE = 0x1000
STACK_BYTES = 1 << 18
HEAP_BYTES = 1 << 21

_SYSCALL_TRAPS = {I386.name: {0x80}, ARM.name: {2}, ARM64.name: {2}, RISCV64.name: {8, 11}}
_TLS_SEGMENT = 6
_AT_PHDR, _AT_PHNUM, _AT_PAGESZ, _AT_HWCAP, _AT_RANDOM = 3, 5, 6, 16, 25


class EmulationError(Exception):
    """The emulation has failed, so its call stacks cannot be trusted."""


class Process:
    def __init__(self, program, arguments):
        self.cpu = cpu = program.cpu
        architecture, mode, model = cpu.emulator
        self.uc = unicorn.Uc(architecture, mode)
        if model is not None:
            self.uc.ctl_set_cpu_model(model)
        cpu.power_on(self.uc)
        self.status = None
        self._entry = program.entry
        self._load(program)
        self._make_stack(program, arguments)
        if cpu is X86_64:
            instruction = x86_const.UC_X86_INS_SYSCALL
            self.uc.hook_add(unicorn.UC_HOOK_INSN, self._on_syscall, aux1=instruction)
        self.uc.hook_add(unicorn.UC_HOOK_INTR, self._on_trap)

    def run(self):
        self.uc.emu_start(self._entry, 0)
        if self.status != 0:
            raise EmulationError(f"the program ended with status {self.status}")

    def stack_from(self, address):
        """Up to the initial SP."""
        return self._stack[address - self._stack_start : self.initial_sp - self._stack_start]

    def _load(self, program):
        start = program.segments[0].address & -PAGE
        end = max(segment.address + segment.size for segment in program.segments)
        self._break = end + PAGE & -PAGE
        self._heap = range(self._break, self._break + HEAP_BYTES)
        self.uc.mem_map(start, self._heap.stop - start)
        for segment in program.segments:
            self.uc.mem_write(segment.address, segment.data)

    def _make_stack(self, program, arguments):
        # As in Linux, so that on 32-bit CPUs the addresses have the sign bit set.
        top = 0xBF80_0000 if self.cpu.word == 4 else 0x3F_FF80_0000
        self._stack_start = top - STACK_BYTES
        self._stack = ctypes.create_string_buffer(STACK_BYTES)
        self.uc.mem_map_ptr(self._stack_start, STACK_BYTES, unicorn.UC_PROT_ALL, self._stack)

        pointers = []
        for data in [bytes(range(1, 17)), b"program", *(text.encode() for text in arguments)]:
            top -= len(data) + 1
            self.uc.mem_write(top, data)
            pointers.append(top)
        random_bytes, *argv = pointers
        auxv = {
            _AT_PHDR: program.headers_address,
            _AT_PHNUM: program.header_count,
            _AT_PAGESZ: PAGE,
            _AT_HWCAP: self.cpu.hwcap,
            _AT_RANDOM: random_bytes,
            0: 0,
        }
        words = [len(argv), *argv, 0, 0, *(word for pair in auxv.items() for word in pair)]
        block = b"".join(word.to_bytes(self.cpu.word, "little") for word in words)
        self.initial_sp = top - len(block) & -16
        self.uc.mem_write(self.initial_sp, block)
        self.uc.reg_write(self.cpu.registers[self.cpu.sp], self.initial_sp)

    def _on_trap(self, uc, number, _):
        if number not in _SYSCALL_TRAPS.get(self.cpu.name, ()):
            pc = uc.reg_read(self.cpu.registers[self.cpu.pc])
            raise EmulationError(f"trap {number} at {pc:#x}")
        self._on_syscall(uc, None)

    def _on_syscall(self, uc, _):
        name = self.cpu.syscalls.get(uc.reg_read(self.cpu.syscall_number))
        arguments = map(uc.reg_read, self.cpu.syscall_arguments)
        result = getattr(self, f"_sys_{name}")(*arguments) if name else -errno.ENOSYS
        uc.reg_write(self.cpu.syscall_result, result % 256**self.cpu.word)

    def _sys_exit_group(self, status, *_):
        self.status = status
        self.uc.emu_stop()
        return 0

    def _sys_write(self, _fd, _bytes, size):
        return size

    def _sys_mprotect(self, *_):
        return 0

    def _sys_brk(self, address, *_):
        if address in self._heap:
            self._break = address
        return self._break

    def _sys_arch_prctl(self, code, address, _):
        if code != 0x1002:  # ARCH_SET_FS
            return -errno.EINVAL
        self.uc.reg_write(x86_const.UC_X86_REG_FS_BASE, address)
        return 0

    def _sys_set_thread_area(self, request, *_):
        _, base = unpack("<II", self.uc.mem_read(request, 8))
        self.uc.mem_write(GDT + 8 * _TLS_SEGMENT, segment_descriptor(base, privilege=3))
        self.uc.mem_write(request, pack("<I", _TLS_SEGMENT))
        return 0

    def _sys_set_tls(self, address, *_):
        self.uc.reg_write(arm_const.UC_ARM_REG_C13_C0_3, address)
        return 0
