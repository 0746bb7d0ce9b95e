"""Go's function table in a stripped program: compared with DWARF, and damaged."""

import random
import shutil
from contextlib import closing

import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.arch import BY_ELF_MACHINE
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import BadFileError
from ebpfprof.process.images import Images
from ebpfprof.runtimes.go import functions
from ebpfprof.runtimes.registry import read_runtime_table
from ebpfprof.unwind.methods import RuleFinder

from support.golang import assert_agrees_with_dwarf
from support.naming import frames_in, text_addresses
from support.synthetic import FilesByPath, mapped
from support.tools import run


def test_names_lines_and_inlined_calls(go_program, tmp_path):
    assert_agrees_with_dwarf(go_program, tmp_path / "stripped")


def methods_used(path, addresses):
    with closing(Images(FilesByPath(), DebugSearch([], pytest.fail), read_runtime_table)) as images:
        image = images.image_for(mapped(0, 1, path), 1)
        methods = RuleFinder(image, BY_ELF_MACHINE[image.elf.machine], frozenset({"go"}))
        at_pcs = [methods.at_pc(address, 0, {}) for address in addresses]
        at_returns = [methods.at_return_address(address, 0, {})[0] for address in addresses]
    return {rule.method for rule in at_pcs + at_returns}


def test_a_damaged_table_gives_a_warning_and_native_frames(go_program, tmp_path):
    damaged = tmp_path / "damaged"
    run("strip", go_program, "-o", damaged)
    whole, addresses = damaged.read_bytes(), text_addresses(damaged, 60)
    with open(damaged, "rb") as file:
        table = ELFFile(file).get_section_by_name(".gopclntab").header
    generator, warnings, methods = random.Random(1), [], set()
    for size, count in [(72, 1)] * 20 + [(table.sh_size, 30), (table.sh_size, 3000)] * 10:
        data = bytearray(whole)
        for _ in range(count):
            data[table.sh_offset + generator.randrange(size)] = generator.choice(
                b"\0\1\x7f\x80\xff"
            )
        damaged.write_bytes(data)
        assert all(frames_in(damaged, addresses, DebugSearch([], warnings.append)))
        methods |= methods_used(damaged, addresses)
    assert "go" in methods
    assert any("the names in its runtime's table were not used" in warning for warning in warnings)
    assert not [warning for warning in warnings if "internal error" in warning]


def test_long_entries_share_one_limit(go_program, tmp_path):
    """An entry just over 32 KiB is read with 256 KiB, which counts against a limit of 256 MiB."""
    length = 32 << 10
    path = shutil.copy(go_program, tmp_path)
    with closing(Images(FilesByPath(), None, read_runtime_table)) as images:
        values = functions.GoCode(images.image_for(mapped(0, 1, path), 1).elf).table.values
    with open(path, "r+b") as file:
        file.seek(next(ELFFile(file).address_offsets(values + 1)))
        file.write(b"\x82\x80\x80\x80\0" * 2 * (length // 10 + 1) + b"\0")
    with closing(Images(FilesByPath(), None, read_runtime_table)) as images:
        code = functions.GoCode(images.image_for(mapped(0, 1, path), 1).elf)
        for _ in range((256 << 20) // (8 * length)):
            code.pc_values(1, 0, length)
        with pytest.raises(BadFileError, match="take too long"):
            code.pc_values(1, 0, length)
