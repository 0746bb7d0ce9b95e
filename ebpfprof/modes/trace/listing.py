"""Plans a trace without attaching anything, for `ebpfprof trace --list`. It needs no BPF."""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from ebpfprof import fs
from ebpfprof.binary.debug_files import DebugSearch
from ebpfprof.binary.elf import BadFileError
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.capture.targets.command import find_program, original_environment
from ebpfprof.capture.targets.expected_files import expected_files
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs.stalls import StalledError
from ebpfprof.linux import procfs
from ebpfprof.modes.trace.unmatched import UnmatchedPatterns
from ebpfprof.uprobes.attaching.files import functions_in, refusal_in, settings_for, settings_of
from ebpfprof.uprobes.attaching.gaps import stall_message
from ebpfprof.uprobes.planning.calls import CallPlanner


def find_matches(
    planner: CallPlanner, pids: Sequence[int], command: Sequence[str], search: DebugSearch
) -> list[str]:
    """Fills `planner.traced`. Returns the reasons why functions are missing."""
    stalled: dict[str, None] = {}
    with closing(HostFiles()) as files:
        unmatched = UnmatchedPatterns(planner, files)
        for pid in pids:
            unmatched.add(pid)
        if command:
            environment = original_environment()
            settings = settings_for(command, environment)
            opened = expected_files([find_program(command[0]), *command[1:]], environment)
        else:
            settings = " ".join(map(settings_of, pids))
            opened = _mapped_files(pids, files, stalled)
        for file, path in opened:
            try:
                with suppress(BadFileError):
                    functions = functions_in(file, path, search, may_download=True)
                    unmatched.plan(functions, refusal_in(functions, settings))
            except StalledError:
                stalled[path] = None
            fs.close(file.fd)
        return ([stall_message(stalled)] if stalled else []) + unmatched.explanations(stalled)


def _mapped_files(
    pids: Sequence[int], files: HostFiles, stalled: dict[str, None]
) -> Iterator[tuple[OpenFile, str]]:
    RunningProcesses(pids).close()  # raises the usual errors for a bad pid
    seen = set()
    for pid in pids:
        try:
            events = procfs.snapshot(pid, 0)
        except PermissionError:
            message = f"may not read the mappings of process {pid}: run with sudo"
            raise ProfilerError(message) from None
        for mapped in (each for each in events if isinstance(each, Mapped) and each.inode):
            if (key := (mapped.device, mapped.inode)) not in seen:
                seen.add(key)
                try:
                    if file := files.open_mapped(mapped, pid):
                        yield file, mapped.path
                except StalledError:
                    stalled[mapped.path] = None
