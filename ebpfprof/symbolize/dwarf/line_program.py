"""Runs a line table's program, and keeps only the rows that cover wanted addresses."""

# Compiled with mypyc.

from typing import Final

from ebpfprof.native import i64
from ebpfprof.symbolize.dwarf.line_table import LineTable
from ebpfprof.symbolize.dwarf.ranges import NO_ADDRESS, Wanted
from ebpfprof.symbolize.dwarf.reader import Reader

_EXTENDED: Final = 0
_COPY: Final = 1
_ADVANCE_PC: Final = 2
_ADVANCE_LINE: Final = 3
_SET_FILE: Final = 4
_CONST_ADD_PC: Final = 8
_FIXED_ADVANCE_PC: Final = 9

_END_SEQUENCE: Final = 1
_SET_ADDRESS: Final = 2


class Row:
    def __init__(self, file: i64, line: i64) -> None:
        self.file = file
        self.line = line


def rows_at(table: LineTable, wanted: Wanted) -> list[Row | None]:
    program = _Program(table, wanted)
    program.run()
    return program.rows


class _Program:
    def __init__(self, table: LineTable, wanted: Wanted) -> None:
        self.rows: list[Row | None] = [None] * len(wanted.addresses)
        self._table = table
        self._wanted = wanted
        self._missing = wanted.count
        self._reader = Reader(table.content, table.program_start)

    def run(self) -> None:
        while self._missing and self._reader.position() < self._table.program_end:
            self._run_sequence()

    def _run_sequence(self) -> None:
        """Addresses only rise in a sequence. A row holds up to the address of the next."""
        table, reader, wanted = self._table, self._reader, self._wanted
        step, first_special = table.instruction_size, i64(len(table.operand_counts) + 1)
        address: i64 = 0
        file: i64 = 1
        line: i64 = 1
        last_file: i64 = 0  # of the row before
        last_line: i64 = 0
        index: i64 = -1  # of the next wanted address, once there is a row
        upcoming: i64 = NO_ADDRESS
        is_over = False
        while not is_over and reader.position() < table.program_end:
            opcode = reader.byte()
            if opcode >= first_special:
                address += (opcode - first_special) // table.line_range * step
                line += (opcode - first_special) % table.line_range + table.line_base
            elif opcode == _EXTENDED:
                size = reader.uleb()
                opcode = reader.byte() if size else 0
                if opcode == _SET_ADDRESS and size in (5, 9):
                    address = reader.number(size - 1) & wanted.address_mask
                elif size:
                    reader.skip(size - 1)
                is_over = opcode == _END_SEQUENCE
                if not is_over:
                    continue
            elif opcode != _COPY:
                if opcode == _ADVANCE_LINE:
                    line += reader.sleb()
                elif opcode == _SET_FILE:
                    file = reader.uleb()
                else:
                    address += self._advance(opcode)
                continue

            if index < 0:  # the sequences of dropped functions start at or near 0
                index = wanted.first_from(address) if address >= wanted.code_start else wanted.count
                upcoming = wanted.at(index)
            while upcoming < address and index < wanted.count:
                if self._found(index, Row(last_file, last_line)):
                    return
                index += 1
                upcoming = wanted.at(index)
            last_file, last_line = file, line

    def _advance(self, opcode: i64) -> i64:
        """How far one of the remaining standard opcodes moves the address."""
        table, reader = self._table, self._reader
        if opcode == _ADVANCE_PC:
            return reader.uleb() * table.instruction_size
        if opcode == _CONST_ADD_PC:
            return (254 - len(table.operand_counts)) // table.line_range * table.instruction_size
        if opcode == _FIXED_ADVANCE_PC:
            return reader.number(2)
        for _ in range(i64(table.operand_counts[opcode - 1])):
            reader.uleb()
        return 0

    def _found(self, index: i64, row: Row) -> bool:
        """Whether that was the last."""
        self._table.content.parse_budget.tick()
        if self.rows[index] is None:
            self.rows[index] = row
            self._missing -= 1
        return self._missing == 0
