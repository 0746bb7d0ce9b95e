"""Every stage after the capture. Recording and replay differ only in what feeds it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ebpfprof.aggregate.book import Mode
from ebpfprof.aggregate.builder import Builder
from ebpfprof.aggregate.kernel_locations import KernelSource
from ebpfprof.aggregate.methods import MethodUse
from ebpfprof.aggregate.site_names import SiteNames
from ebpfprof.aggregate.tally import Tally
from ebpfprof.binary.debug_file import DebugSearch, usual_search
from ebpfprof.capture.facts import Facts, Stop
from ebpfprof.events import Account, Event, FileSource, JitFiles, ProcessMemory, Steering
from ebpfprof.process.images import Images
from ebpfprof.process.unused_files import IsMapped
from ebpfprof.profile.comments import RUN, SPAN
from ebpfprof.profile.model import Profile
from ebpfprof.runtimes.host import Host
from ebpfprof.symbols.kernel import lines_for
from ebpfprof.syscalls import give_back_memory
from ebpfprof.unwind.outcome import METHODS
from ebpfprof.unwind.walk import Unwinder


class UnwindOptions(NamedTuple):
    methods: frozenset[str] = frozenset(METHODS)
    debug_dirs: Sequence[str] = ()
    with_lines: bool = True  # and with inlined frames
    tell: Callable[[str], None] = lambda line: None  # says a line to the user

    def debug_search(self) -> DebugSearch:
        return usual_search(self.debug_dirs, self.tell)


class Result(NamedTuple):
    profile: Profile
    method_use: MethodUse
    account: Account  # the mode's


class Pipeline:
    def __init__(
        self,
        files: FileSource,
        steering: Steering | None,
        options: UnwindOptions,
        mode: Mode,
        memory: ProcessMemory | None = None,
        jit_files: JitFiles | None = None,
    ) -> None:
        self.host = Host(memory, steering, options.with_lines, jit_files)
        self._files = files
        self._images = Images(files, options.debug_search())
        unwinder = Unwinder(options.methods)
        names = SiteNames(self._images, unwinder, options.with_lines)
        self._tally = Tally(self._images, unwinder, self.host, mode, names)
        self.residents = self._tally.residents

    def feed(self, events: Iterable[Event]) -> None:
        self._tally.add_all(events)

    def close_unused_files(self, is_mapped: IsMapped) -> None:
        self._tally.close_unused_files(is_mapped)

    def failures(self) -> int:
        return self._tally.failures

    def finish(self, facts: Facts) -> Result:
        self.residents.close()  # they may have names and notes to add
        mode, names = self._tally.mode, self._tally.names
        account = mode.finish(facts.clock_start, facts.clock_start + facts.duration_ns)
        account = account._replace(lines=[*account.lines, *self.host.notes])
        ledger = mode.book.take_ledger()
        kernel = KernelSource(self._kernel_lines_for, self._files.kernel_build_id)
        kernel.look_up_now(ledger)
        names.name_all()
        give_back_memory()
        builder = Builder(ledger, mode, names, list(names.mappings), kernel)
        profile = Profile(
            *mode.units,
            time_ns=facts.started_at_ns,
            duration_ns=facts.duration_ns,
            mappings=builder.mappings(),
            samples=builder.samples,
            comments=(RUN if facts.stopped_by is Stop.TARGET_EXITED else SPAN,),
            losses=facts.losses(),
        )
        return Result(profile, names.method_use, account)

    def close(self) -> None:
        self.residents.close()
        self._images.close()

    def _kernel_lines_for(self, addresses: list[int]) -> list[bytes]:
        return lines_for(self._files.kernel_symbols(addresses), addresses)
