"""Each target builds a valid input once, and returns a function that tries one mutation of it."""

from fuzz.targets import captures, debug_info, elf, fleet, jit, kernel, profiles, runtimes, walks

# The target, its default number of inputs, and text in an outcome that shows an input got deep.
TARGETS = {
    "walk": (walks.walk, 25, "a chain"),
    "cfi": (walks.cfi, 80, "corrupt-table"),
    "expressions": (walks.expressions, 60, "corrupt-table"),
    "instructions": (walks.instructions, 20, "by code"),
    "frame-tables": (elf.frame_tables, 60, "corrupt-table"),
    "ehabi": (elf.ehabi, 40, "by ehabi"),
    "headers": (elf.headers, 60, "by dwarf"),
    "holes": (elf.holes, 2, "by dwarf"),
    "symbols": (elf.symbols, 40, "@plt"),
    "pclntab": (elf.pclntab, 30, "by go"),
    "check": (elf.check, 10, "disagree"),
    "api": (elf.api, 15, "Backtrace"),
    "probe-sites": (elf.probe_sites, 40, "RETURN"),
    "dwarf": (debug_info.dwarf, 120, "some source lines are missing"),
    "traced-copies": (debug_info.traced_copies, 40, "are missing"),
    "compression": (debug_info.compression, 40, "does not inflate"),
    "demangling": (debug_info.demangling, 100, "shop::"),
    "perf-map": (jit.perf_map, 60, "Shop.Box"),
    "jitdump": (jit.jitdump, 50, "by jit"),
    "cpython": (runtimes.cpython, 40, "[python]"),
    "hotspot": (runtimes.hotspot, 300, "[("),
    "btf": (kernel.btf, 300, "task_comm"),
    "raw": (captures.raw, 40, "Wrote"),
    "pprof": (profiles.pprof, 50, "Wrote"),
    "folded": (profiles.folded, 30, "Wrote"),
    "gperftools": (profiles.gperftools, 40, "Wrote"),
    "store": (fleet.store, 40, "Wrote"),
    "replies": (fleet.replies, 200, "HTTP"),
    "spool": (fleet.spool, 200, "WindowRows"),
}
