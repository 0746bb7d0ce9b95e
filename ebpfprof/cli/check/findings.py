"""What `ebpfprof check` says about a file."""

import os
from collections.abc import Iterator

from ebpfprof.arch.descriptor import Arch, FrameLayout
from ebpfprof.arch.instructions import has_capstone
from ebpfprof.binary.debug_search import usual_search
from ebpfprof.binary.programs import open_program
from ebpfprof.binary.tables import Tables
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError
from ebpfprof.fs import Origin, Root
from ebpfprof.symbolize.native import name_in_file
from ebpfprof.unwind.audit import Audit, TableAudit

_MAX_LISTED = 20


def show_findings(path: str, debug_dirs: list[str], limit: int) -> None:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise ProfilerError(f"{path} is no file that can be read: check the path")
    with open(path, "rb") as file:
        elf, arch = open_program(path, file.fileno())
        origin = Origin(Root("/"), os.path.realpath(path))
        tables = Tables(elf, usual_search(debug_dirs, log), origin)
        show(*_report(path, tables, arch, Audit(tables, arch, limit)))


def _report(path: str, tables: Tables, arch: Arch, audit: Audit) -> Iterator[str]:
    total = audit.code_bytes_in(audit.code)
    yield f"{path}: {arch.name}, {total:,} bytes of code, build id {tables.elf.build_id or 'none'}"
    yield ""
    if not audit.tables:
        yield "It has no unwind tables: its instructions and frame pointers have to tell."
        return
    yield f"{'table':14}{'entries':>9}{'covers':>9}{'compared':>10}{'disagree':>10}"
    for table in audit.tables:
        share = audit.code_bytes_in(table.covered) / total
        counts = f"{table.compared:10,}{len(table.disagreements):10,}"
        yield f"{table.name:14}{table.entries:9,}{share:9.1%}{counts}"
    covered = audit.code_bytes_in([span for table in audit.tables for span in table.covered])
    yield ""
    bare = total - covered
    yield f"{bare:,} bytes ({bare / total:.1%}), padding included, are in no table."
    for table in audit.tables:
        for outcome, count in table.unusable.most_common():
            yield f"{table.name}: {outcome} in {count:,} of its entries."
        yield from _disagreements(path, tables, arch, table)
    if not has_capstone():
        yield "Nothing was compared with the code: pip install capstone."


def _disagreements(path: str, tables: Tables, arch: Arch, table: TableAudit) -> Iterator[str]:
    listed = table.disagreements[:_MAX_LISTED]
    addresses = [found.address & ~arch.instruction_set_mask for found in listed]
    names = name_in_file(path, tables, addresses)
    for address, found in zip(addresses, listed, strict=True):
        yield ""
        yield f"{table.name} disagrees with the code at {address:#x} in {names[address].name}:"
        yield f"  table: {_describe(found.by_table, arch)}"
        yield f"  code:  {_describe(found.by_code, arch)}"
    if len(table.disagreements) > len(listed):
        yield f"... and in {len(table.disagreements) - len(listed):,} more entries."


def _describe(layout: FrameLayout, arch: Arch) -> str:
    special = {arch.pc: "pc", arch.sp: "sp", arch.return_register: "return address"}

    def name(register: int) -> str:
        return special.get(register, f"r{register}")

    saved = [f"{name(register)} at CFA{offset:+}" for register, offset in sorted(layout.saved)]
    return ", ".join([f"CFA = {name(layout.base)}{layout.size:+}", *saved])
