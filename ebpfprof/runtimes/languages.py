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
        "Ruby",
        r"(lib)?ruby[-\d.]*",
        ("rb_vm_exec", "vm_exec", "vm_exec_core"),
        ("ruby_run_node", "rb_eval_string"),
        "rbspy and stackprof show Ruby's methods",
        has_jit=True,
    ),
    Language(
        "PHP",
        r"(lib)?php[-\d.]*(-?(fpm|cgi|zts)[\d.]*)?",
        ("execute_ex",),
        ("zend_execute", "zend_call_function"),
        "phpspy and Excimer show PHP's functions",
        has_jit=True,
    ),
    Language(
        "Perl",
        r"(lib)?perl[\d.]*",
        ("Perl_runops_standard", "Perl_runops_debug"),
        ("perl_run",),
        "Devel::NYTProf shows Perl's subroutines",
    ),
    Language(
        "LuaJIT",
        r"(lib)?luajit[-\d.]*",
        (),
        (),
        "Its own profiler, luajit -jp, shows Lua's functions",
        has_jit=True,
    ),
    Language(
        "Lua",
        r"(lib)?lua[-\d.]*(-c\+\+)?",
        ("luaV_execute",),
        ("lua_pcallk", "lua_callk", "lua_pcall", "lua_call", "lua_cpcall", "lua_resume"),
        "A profiler that uses debug.sethook shows Lua's functions",
    ),
    Language(
        "Erlang",
        r"beam(\.[a-z]+)*\.(smp|emu|jit)",
        ("process_main",),
        (),
        "With +JPperf true it writes a perf map, which names Erlang's and Elixir's functions",
        has_jit=True,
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
