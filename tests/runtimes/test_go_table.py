"""Go's function table in a stripped program: compared with DWARF, and damaged."""

import random
import shutil
import struct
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
    # The first functions are checked when the table is opened, and the last only when used.
    header, everywhere = range(72), range(table.sh_size)
    last = everywhere[-table.sh_size // 10 :]
    damage = [(header, 1)] * 20 + [(everywhere, 30), (everywhere, 3000), (last, 300)] * 7
    for part, count in damage:
        data = bytearray(whole)
        for _ in range(count):
            data[table.sh_offset + generator.choice(part)] = generator.choice(b"\0\1\x7f\x80\xff")
        damaged.write_bytes(data)
        assert all(frames_in(damaged, addresses, DebugSearch([], warnings.append)))
        methods |= methods_used(damaged, addresses)
    assert "go" in methods
    assert any("the names in its runtime's table were not used" in warning for warning in warnings)
    assert not [warning for warning in warnings if "internal error" in warning]


def read_edited(program, copy, edit):
    """`edit` changes the list of words in `runtime.firstmoduledata`."""
    data, layout = bytearray(program.read_bytes()), struct.Struct("<48Q")
    with open(program, "rb") as file:
        elf = ELFFile(file)
        [symbol] = elf.get_section_by_name(".symtab").get_symbol_by_name("runtime.firstmoduledata")
        offset = next(elf.address_offsets(symbol["st_value"]))
    layout.pack_into(data, offset, *edit(list(layout.unpack_from(data, offset)))[:48])
    copy.write_bytes(data)
    with closing(Images(FilesByPath(), None, read_runtime_table)) as images:
        code = functions.GoCode(images.image_for(mapped(0, 1, copy), 1).elf)
        found = map(code.function_at, addresses := text_addresses(program, 200))
        return [
            [(code.name_of(symbol), symbol.is_wrapper) for symbol, _ in function.calls_at(address)]
            for function, address in zip(found, addresses, strict=True)
            if function
        ]


def test_the_fields_of_moduledata_are_found_wherever_they_are(go_program, tmp_path):
    def insert_fields(words):
        return [*words[:5], 7, *words[5:30], words[0], words[22], *words[30:]]

    expected = read_edited(go_program, tmp_path / "same", list)
    assert sum(len(calls) > 1 for calls in expected) > 10
    assert read_edited(go_program, tmp_path / "moved", insert_fields) == expected


@pytest.mark.parametrize(("first", "message"), [(20, "where its code"), (30, "inlined calls")])
def test_a_missing_field_of_moduledata_gives_a_reason(go_program, tmp_path, first, message):
    with pytest.raises(BadFileError, match=message):
        read_edited(go_program, tmp_path / "cut", lambda words: words[:first] + words[:1] * 48)


def test_long_entries_share_one_limit(go_program, tmp_path):
    """An entry just over 32 KiB is read with 256 KiB, which counts against a limit of 256 MiB."""
    length, offset = 32 << 10, 64 << 10  # past the entries that are checked on opening
    path = shutil.copy(go_program, tmp_path)
    with closing(Images(FilesByPath(), None, read_runtime_table)) as images:
        values = functions.GoCode(images.image_for(mapped(0, 1, path), 1).elf).table.values
    with open(path, "r+b") as file:
        file.seek(next(ELFFile(file).address_offsets(values + offset)))
        file.write(b"\x82\x80\x80\x80\0" * 2 * (length // 10 + 1) + b"\0")
    with closing(Images(FilesByPath(), None, read_runtime_table)) as images:
        code = functions.GoCode(images.image_for(mapped(0, 1, path), 1).elf)
        for _ in range((256 << 20) // (8 * length)):
            code.pc_values(offset, 0, length)
        with pytest.raises(BadFileError, match="take too long"):
            code.pc_values(offset, 0, length)
