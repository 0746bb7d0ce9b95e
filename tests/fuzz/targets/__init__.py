"""Each builds its sound input once, and returns the function that tries one damaged copy."""

from fuzz.targets import captures, debug_info, elf, fleet, jit, kernel, profiles, runtimes, walks

# With the number of inputs that CI runs, and a sign in an outcome that the input got deep enough.
TARGETS = {
    "walk": (walks.walk, 50, "a chain"),
    "cfi": (walks.cfi, 100, "corrupt-table"),
    "expressions": (walks.expressions, 100, "corrupt-table"),
    "instructions": (walks.instructions, 40, "by code"),
    "frame-tables": (elf.frame_tables, 60, "corrupt-table"),
    "ehabi": (elf.ehabi, 40, "by ehabi"),
    "headers": (elf.headers, 60, "by dwarf"),
    "holes": (elf.holes, 3, "by dwarf"),
    "symbols": (elf.symbols, 60, "@plt"),
    "pclntab": (elf.pclntab, 30, "by go"),
    "check": (elf.check, 20, "disagree"),
    "api": (elf.api, 30, "Backtrace"),
    "probe-sites": (elf.probe_sites, 40, "RETURN"),
    "dwarf": (debug_info.dwarf, 200, "some source lines are missing"),
    "compression": (debug_info.compression, 60, "does not inflate"),
    "demangling": (debug_info.demangling, 100, "shop::"),
    "perf-map": (jit.perf_map, 60, "Shop.Box"),
    "jitdump": (jit.jitdump, 60, "by jit"),
    "cpython": (runtimes.cpython, 60, "[python]"),
    "hotspot": (runtimes.hotspot, 300, "[("),
    "btf": (kernel.btf, 300, "task_comm"),
    "raw": (captures.raw, 60, "Wrote"),
    "pprof": (profiles.pprof, 80, "Wrote"),
    "folded": (profiles.folded, 50, "Wrote"),
    "gperftools": (profiles.gperftools, 60, "Wrote"),
    "store": (fleet.store, 60, "Wrote"),
    "replies": (fleet.replies, 200, "HTTP"),
    "spool": (fleet.spool, 200, "Parcel"),
}
