"""Explains why a pattern has no probes, and decides whether it may still get some."""

import os
import re
from collections.abc import Collection
from contextlib import ExitStack, suppress

from ebpfprof import fs
from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.capture.files import HostFiles
from ebpfprof.errors import ProfilerError
from ebpfprof.fs import Root
from ebpfprof.linux import procfs
from ebpfprof.text import printable
from ebpfprof.uprobes.attaching.gaps import stall_message
from ebpfprof.uprobes.planning.calls import CallPlanner
from ebpfprof.uprobes.planning.functions import FileFunctions
from ebpfprof.uprobes.planning.patterns import FunctionPattern, Globs
from ebpfprof.uprobes.specs import ProbePlan

_LOADS_CODE = re.compile(rb"(dlm?open|exec[lv]\w{0,3}|posix_spawnp?|system|popen)\0")
_C_LIBRARY = re.compile(r"(libc|libdl|libpthread|ld)[.-]")  # these define those functions
_MAX_PROCESSES = 16
_MAX_MAP_BYTES = 32 << 20


class UnmatchedPatterns:
    """Wraps the planner, to see each file. `stalled` has the paths that could not be read."""

    def __init__(self, planner: CallPlanner, files: HostFiles) -> None:
        self._planner = planner
        self._files = files
        self._may_load_more = False
        self._perf_maps: list[tuple[Root, str]] = []

    def plan(self, functions: FileFunctions, refusal: str) -> ProbePlan:
        if not self._may_load_more and not _C_LIBRARY.match(os.path.basename(functions.path)):
            self._may_load_more = bool(_LOADS_CODE.search(dynamic_strings(functions.tables.elf)))
        return self._planner.plan(functions, refusal)

    def add(self, pid: int) -> None:
        if len(self._perf_maps) < _MAX_PROCESSES and (
            root := self._files.mount_namespaces.root_of(pid)
        ):
            with suppress(OSError, IndexError):
                inner_pid = procfs.status_field(pid, "NSpid").split()[-1:] or [str(pid)]
                self._perf_maps.append((root, f"/tmp/perf-{inner_pid[0]}.map"))

    def check_start(self, stalled: Collection[str], may_gain_targets: bool) -> None:
        """Raises ProfilerError if the trace cannot produce any result."""
        matches = self._planner.matches
        # A stalled file is not read again later.
        needed = [path for each in matches.unmatched for path in filter(each.admits, list(stalled))]
        if needed and not self._planner.has_probes() and not may_gain_targets:
            raise ProfilerError(stall_message(dict.fromkeys(needed)))
        in_files = [pattern for pattern in matches.unmatched if not self._jit_name(pattern)]
        may_match_later = any(
            may_gain_targets or self._may_load_more or matches.lacks_library(p) for p in in_files
        )
        if not self._planner.has_probes() and not may_match_later:
            raise ProfilerError(self.explanations(stalled)[0])
        for pattern in matches.unmatched:
            self._planner.warn(f"So far, {self._explain(pattern, stalled)}.")

    def explanations(self, stalled: Collection[str]) -> list[str]:
        planner = self._planner
        refused = [] if planner.has_probes() else planner.traced[:1]
        return [
            *(f"cannot probe {f.name}: {f.refusal}; ebpfprof record samples it" for f in refused),
            *(self._explain(pattern, stalled) for pattern in planner.matches.unmatched),
            *planner.matches.faults,
        ]

    def _explain(self, pattern: FunctionPattern, stalled: Collection[str]) -> str:
        if paths := list(filter(pattern.admits, list(stalled))):
            path = printable(paths[0])
            return f"{pattern.text} may be in {path}, whose file system does not answer"
        if name := self._jit_name(pattern):
            return (
                f"{pattern.text} matches only JIT code, such as {name}, and probes need code that "
                "lies in a file; ebpfprof record samples it"
            )
        return self._planner.matches.explain(pattern)

    def _jit_name(self, pattern: FunctionPattern) -> str:
        """A JIT decorates its names, as in `JS:*work app.js:1`, so one matching word is enough."""
        globs = Globs([pattern.glob, pattern.text])
        for root, path in self._perf_maps:
            with suppress(OSError), ExitStack() as cleanup:
                if (fd := root.open(path)) is None:
                    continue
                cleanup.callback(fs.close, fd)
                size = min(fs.stat(fd).st_size, _MAX_MAP_BYTES)
                for line in fs.read(fd, size, 0).decode(errors="backslashreplace").splitlines():
                    name = line.split(" ", 2)[-1]
                    if any(map(globs.match, (name, *re.findall(r"\w+", name)))):
                        return name
        return ""
