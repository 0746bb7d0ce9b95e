"""The trials of one run: which sections remain in the file, and which methods are enabled."""

from enum import Enum, auto
from typing import NamedTuple

from oracle.cpus import ARM

from support.tools import run


class Goal(NamedTuple):
    max_wrong: float  # both in percent
    min_complete: float


WITH_TABLES = Goal(max_wrong=0, min_complete=99.9)
WITHOUT_TABLES = Goal(max_wrong=0.1, min_complete=95)


class Scope(Enum):
    """Which instructions count. A table is not graded on a libc that was built without it."""

    ALL = auto()
    OWN = auto()  # from main inward, all frames are the program's own
    LIBC = auto()  # all the others


class Trial(NamedTuple):
    name: str
    edits: tuple[str, ...]  # objcopy's options
    methods: frozenset[str]
    scope: Scope
    goal: Goal | None  # with none, the row is only reported

    @property
    def ends_at_main(self):
        """One method alone cannot get through libc's start-up, so main's caller is its root."""
        return len(self.methods) == 1


_ALL_METHODS = frozenset({"dwarf", "ehabi", "code", "fp"})
_NO_TABLE_METHODS = frozenset({"code", "fp"})

_NO_EH_FRAME = ("--remove-section=.eh_frame*",)
_NO_DEBUG_FRAME = ("--remove-section=.debug_frame",)
_NO_EHABI = ("--remove-section=.ARM.ex*",)
_STRIPPED = ("--strip-all",)
_EH_FRAME = _NO_DEBUG_FRAME + _NO_EHABI
_DEBUG_FRAME = _NO_EH_FRAME + _NO_EHABI
_COMPRESSED = (*_DEBUG_FRAME, "--compress-debug-sections=zlib")
_EHABI = _NO_EH_FRAME + _NO_DEBUG_FRAME
_NO_TABLES = _EHABI + _NO_EHABI


def trials_of(build):
    if build.keeps_frame_pointers:
        return [
            Trial("frame pointers", _NO_TABLES, _NO_TABLE_METHODS, Scope.ALL, WITHOUT_TABLES),
            _alone("frame pointers", _NO_TABLES, "fp"),
        ]
    cpu = build.cpu
    name, edits, method = (
        ("EHABI", _EHABI, "ehabi") if cpu is ARM else (".eh_frame", _EH_FRAME, "dwarf")
    )
    scope = Scope.ALL if cpu.libc_has_tables else Scope.OWN
    trials = [
        _with_table(name, edits, scope),
        _with_table(f"{name}, stripped", edits + _STRIPPED, scope),
        _with_table(".debug_frame", _DEBUG_FRAME),
        _with_table(".debug_frame, compressed", _COMPRESSED),
    ]
    if cpu is ARM:
        trials.append(_with_table(".debug_frame and EHABI", _NO_EH_FRAME))
    if not cpu.libc_has_tables:
        shipped = edits + _STRIPPED
        trials.append(Trial("libc's few tables", shipped, _ALL_METHODS, Scope.LIBC, WITHOUT_TABLES))
    return [
        *trials,
        _without_tables("no tables", _NO_TABLES),
        _without_tables("no tables, stripped", _NO_TABLES + _STRIPPED),
        _alone(name, edits, method),
        _alone(".debug_frame, compressed", _COMPRESSED, "dwarf"),
    ]


def _with_table(name, edits, scope=Scope.OWN):
    return Trial(name, edits, _ALL_METHODS, scope, WITH_TABLES)


def _without_tables(name, edits):
    return Trial(name, edits, _NO_TABLE_METHODS, Scope.ALL, WITHOUT_TABLES)


def _alone(name, edits, method):
    """Shows that a table is read at all. The fallback to `code` would hide that."""
    return Trial(f"{name}, alone", edits, frozenset({method}), Scope.OWN, None)


def edited_file(program, trial):
    """A copy with the same code at the same addresses."""
    path = program.path.with_name("-".join(trial.name.replace(",", "").lstrip(".").split()))
    run(f"{program.cpu.triple}-objcopy", *trial.edits, program.path, path)
    return path
