"""The interpreters that ebpfprof detects and cannot read."""

from typing import NamedTuple


class Language(NamedTuple):
    name: str
    files: str  # a pattern for the names of the files that hold nothing else
    # The functions that run its code. Where stripping has hidden them all, any frame in one of the
    # above files counts.
    evaluators: tuple[str, ...]
    # Exported functions that call an evaluator, in case that is hidden or has a cold part.
    entries: tuple[str, ...]
    remedy: str
    has_jit: bool = False  # so that generated code in the process is taken for its own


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


def pattern_for(files: str) -> str:
    """For whole paths."""
    return rf"/(?:{files})(?:\.so[\d.]*)?$"
