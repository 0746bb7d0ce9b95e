"""`ebpfprof trace --list`: the functions that would be traced. It needs no BPF."""

from collections.abc import Iterator
from contextlib import closing, suppress

from ebpfprof import fs
from ebpfprof.binary.debug_files import default_search
from ebpfprof.binary.elf import BadFileError
from ebpfprof.capture.files import HostFiles
from ebpfprof.capture.targets import RunningProcesses
from ebpfprof.capture.targets.command import find_program, original_environment
from ebpfprof.cli.terminal import log, show
from ebpfprof.errors import ProfilerError
from ebpfprof.events import Mapped, OpenFile
from ebpfprof.fs.stalls import StalledError
from ebpfprof.linux import procfs
from ebpfprof.modes.trace.unmatched import UnmatchedPatterns
from ebpfprof.report.calls import copies, coverage, give_unique_names
from ebpfprof.session.request import RecordingRequest
from ebpfprof.uprobes.attaching.expected_files import expected_files
from ebpfprof.uprobes.attaching.files import functions_in, refusal_in, settings_for, settings_of
from ebpfprof.uprobes.attaching.gaps import stall_message
from ebpfprof.uprobes.planning.calls import CallPlanner

_NAME_WIDTH = 48


def show_matches(request: RecordingRequest, planner: CallPlanner) -> int:
    search = default_search(request.debug_dirs, log)
    with closing(HostFiles()) as files:
        misses = UnmatchedPatterns(planner, files)
        for pid in request.pids:
            misses.add(pid)
        settings = " ".join(map(settings_of, request.pids))
        if request.command:
            settings = settings_for(request.command, original_environment())
        for file, path in _files_of(request, files, misses.stalled):
            try:
                with suppress(BadFileError):
                    functions = functions_in(file, path, search, may_download=True)
                    misses.plan(functions, refusal_in(functions, settings))
            except StalledError:
                misses.stalled[path] = None
            fs.close(file.fd)
        explanations = [stall_message(misses.stalled)] if misses.stalled else []
        explanations += misses.explanations()
    if not planner.traced:
        raise ProfilerError(explanations[0])
    give_unique_names(planner.traced)
    width = min(max(len(function.unique_name) for function in planner.traced), _NAME_WIDTH)
    rows = [
        "  ".join(
            filter(
                None, (f"{f.unique_name:{width}}", f"{f.path}+{f.start:#x}", copies(f), coverage(f))
            )
        )
        for f in planner.traced
    ]
    show(*sorted(rows))
    log(*(f"Warning: {explanation}." for explanation in explanations))
    return 0


def _files_of(
    request: RecordingRequest, files: HostFiles, stalled: dict[str, None]
) -> Iterator[tuple[OpenFile, str]]:
    if command := request.command:
        yield from expected_files([find_program(command[0]), *command[1:]], original_environment())
    RunningProcesses(request.pids).close()  # raises for an invalid pid
    seen = set()
    for pid in request.pids:
        try:
            events = procfs.snapshot(pid, 0)
        except PermissionError:
            raise ProfilerError(
                f"may not read the mappings of process {pid}: run with sudo"
            ) from None
        for mapped in (each for each in events if isinstance(each, Mapped) and each.inode):
            if (key := (mapped.device, mapped.inode)) not in seen:
                seen.add(key)
                try:
                    if file := files.open_mapped(mapped, pid):
                        yield file, mapped.path
                except StalledError:
                    stalled[mapped.path] = None
