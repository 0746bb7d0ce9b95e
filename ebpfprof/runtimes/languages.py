"""The interpreters that are detected, but whose frames cannot be read."""

from typing import NamedTuple


class Language(NamedTuple):
    name: str
    files: str  # a pattern for the names of the files that contain only this interpreter
    # The functions that run the language's code. If all are stripped, the whole file counts.
    evaluators: tuple[str, ...]
    # Exported functions that call an evaluator, which may be hidden or have a cold part.
    entry_points: tuple[str, ...]
    remedy: str
    has_jit: bool = False  # generated code in the process is then attributed to this language


LANGUAGES = (
    Language(
        "Lua",
        r"(lib)?lua[-\d.]*(-c\+\+)?",
        ("luaV_execute",),
        ("lua_pcallk", "lua_callk", "lua_pcall", "lua_call", "lua_cpcall", "lua_resume"),
        "A profiler that uses debug.sethook shows Lua's functions",
    ),
    Language(
        "Tcl",
        r"libtcl[\d.]+",
        ("TclNRRunCallbacks",),
        (),
        "Tcllib's profiler package shows Tcl's procedures",
    ),
    Language("R", r"libR", ("Rf_eval",), (), "Rprof shows R's functions"),
    Language("PyPy", r"libpypy[\d.]*-c", (), (), "vmprof shows its functions", has_jit=True),
    Language("OpenJ9", r"libj9vm\d+", (), (), "Java's frames are read in HotSpot", has_jit=True),
)


def path_pattern(file_names: str) -> str:
    return rf"/(?:{file_names})(?:\.so[\d.]*)?$"
