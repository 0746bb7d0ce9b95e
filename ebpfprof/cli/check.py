"""`ebpfprof check`: how well a file can be unwound."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ebpfprof.cli.arguments import Parser
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError
from ebpfprof.session import values

if TYPE_CHECKING:
    from ebpfprof.arch.descriptor import Arch, FrameLayout
    from ebpfprof.binary.tables import ElfTables
    from ebpfprof.unwind.audit import TableAudit, UnwindAudit

_MAX_LISTED = 20


def main(arguments: list[str]) -> int:
    parsed = parser().parse_args(arguments)
    from ebpfprof.binary.debug_files import default_search  # noqa: PLC0415 - not for --help
    from ebpfprof.binary.elf import open_program  # noqa: PLC0415
    from ebpfprof.binary.tables import ElfTables  # noqa: PLC0415
    from ebpfprof.fs import Origin, Root  # noqa: PLC0415
    from ebpfprof.runtimes.registry import read_runtime_table  # noqa: PLC0415
    from ebpfprof.unwind.audit import UnwindAudit  # noqa: PLC0415

    path = parsed.binary
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise ProfilerError(f"{path} is not a readable file: check the path")
    with open(path, "rb") as file:
        elf, arch = open_program(path, file.fileno())
        origin = Origin(Root("/"), os.path.realpath(path))
        tables = ElfTables(elf, default_search(parsed.debug_dir, log), origin, read_runtime_table)
        show(*_report(path, tables, arch, UnwindAudit(tables, arch, parsed.limit)))
    return 0


def parser() -> Parser:
    parser = Parser(
        usage="ebpfprof check BINARY [OPTION]...",
        description="Shows which unwind tables a file has, how much code each covers, and where\n"
        "a table disagrees with the code. The file may be for any supported CPU.",
        epilog="examples:\n  ebpfprof check /usr/bin/xz\n  ebpfprof check /usr/bin/ls --limit 100",
    )
    parser.add_argument("binary", metavar="BINARY", help="a program or a shared library")
    parser.add_argument(
        "--limit",
        type=values.count,
        default=2000,
        metavar="N",
        help="compare at most N entries of each table with the code (default %(default)s)",
    )
    parser.add_debug_dirs()
    return parser


def _report(path: str, tables: "ElfTables", arch: "Arch", audit: "UnwindAudit") -> Iterator[str]:
    from ebpfprof.arch.instructions import has_capstone  # noqa: PLC0415 - not for --help

    total = audit.code_bytes_in(audit.code)
    yield f"{path}: {arch.name}, {total:,} bytes of code, build id {tables.elf.build_id or 'none'}"
    yield ""
    if not audit.tables:
        yield "It has no unwind tables, so it is unwound by instructions and frame pointers."
        return
    yield f"{'table':14}{'entries':>9}{'covers':>9}{'compared':>10}{'disagree':>10}"
    for table in audit.tables:
        share = audit.code_bytes_in(table.covered) / total
        counts = f"{table.compared:10,}{len(table.disagreements):10,}"
        yield f"{table.name:14}{table.entries:9,}{share:9.1%}{counts}"
    covered = audit.code_bytes_in([span for table in audit.tables for span in table.covered])
    yield ""
    uncovered = total - covered
    yield f"{uncovered:,} bytes ({uncovered / total:.1%}), padding included, are in no table."
    for table in audit.tables:
        for outcome, count in table.unusable.most_common():
            yield f"{table.name}: {outcome} in {count:,} of its entries."
        yield from _disagreements(path, tables, arch, table)
    if not has_capstone():
        yield "Nothing was compared with the code: pip install capstone."


def _disagreements(
    path: str, tables: "ElfTables", arch: "Arch", table: "TableAudit"
) -> Iterator[str]:
    from ebpfprof.symbolize.symbol_names import name_in_file  # noqa: PLC0415 - not for --help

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


def _describe(layout: "FrameLayout", arch: "Arch") -> str:
    special = {arch.pc: "pc", arch.sp: "sp", arch.return_register: "return address"}

    def name(register: int) -> str:
        return special.get(register, f"r{register}")

    saved = [f"{name(register)} at CFA{offset:+}" for register, offset in sorted(layout.saved)]
    return ", ".join([f"CFA = {name(layout.base)}{layout.size:+}", *saved])
