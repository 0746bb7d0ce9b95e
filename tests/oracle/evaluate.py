"""Traces one build once, and unwinds each of its steps in each trial."""

from contextlib import closing
from functools import cache

from elftools.elf.elffile import ELFFile

from ebpfprof.events import MemoryChunk, Sample, Thread
from ebpfprof.process.images import Images
from ebpfprof.process.space import AddressSpace
from ebpfprof.unwind.unwinder import Unwinder
from oracle.builds import compile_build
from oracle.linux import PAGE
from oracle.program import segments_of
from oracle.score import Failure, Grade, Score, grade, last_true_frame
from oracle.trace import trace
from oracle.trials import Scope, edited_file

from support.synthetic import FilesByPath, mapped

_THREAD = Thread(1, 1, "program", "program")


class BuildEvaluator:
    def __init__(self, build, folder, libc_parts):
        folder.mkdir(parents=True, exist_ok=True)
        self.build = build
        self.program = compile_build(build, folder)
        self.initial_sp, steps = trace(self.program, [str(build.number), *libc_parts])

        is_own, name_at = cache(self.program.is_own), cache(self.program.name_at)
        at_main = next(index for index, step in enumerate(steps) if name_at(step.pc) == "main")
        self._start_up_frames = len(steps[at_main].callers)
        self.steps = steps if build.includes_start_up else steps[at_main:]
        self._steps_in = {Scope.ALL: self.steps, Scope.OWN: [], Scope.LIBC: []}
        for step in self.steps:
            inner = [step.pc, *(address - 1 for address in step.callers[: -self._start_up_frames])]
            is_all_own = name_at(inner[-1]) == "main" and all(map(is_own, inner))
            self._steps_in[Scope.OWN if is_all_own else Scope.LIBC].append(step)

    def score(self, trial):
        path, machine = edited_file(self.program, trial), self.program.cpu.elf_machine
        score, failures = Score(), {}
        with closing(StepUnwinder(path, trial.methods, machine, self.initial_sp)) as unwinder:
            for step in self._steps_in[trial.scope]:
                truth, found, outcome = self._walk(unwinder, trial, step)
                result = grade(truth, found, outcome == "complete")
                score.grades[result] += 1
                if result is not Grade.COMPLETE:
                    key = (result, outcome, truth[last_true_frame(truth, found)])
                    if key not in failures:
                        failures[key] = self._failure(step, result, outcome, truth, found)
                    failures[key].count += 1
        score.failures += failures.values()
        return score

    def _walk(self, unwinder, trial, step):
        truth = (step.pc, *step.callers)
        try:
            found, outcome = unwinder.walk(step)
        except Exception as error:
            error.add_note(f"{self.build}, {trial.name}: {' < '.join(self._names(truth))}")
            raise
        if trial.ends_at_main:
            depth = len(truth) - self._start_up_frames + 1
            return truth[:depth], found[:depth], "complete" if len(found) >= depth else outcome
        return truth, found, outcome

    def _failure(self, step, result, outcome, truth, found):
        index = last_true_frame(truth, found)
        names = self._names(truth)
        if index == 0:
            what = self.program.instruction_at(step.pc, step.is_thumb).strip()
        else:
            what = "as a caller"
        return Failure(
            build=str(self.build),
            grade=result,
            function=names[index].partition("+")[0],
            place=f"{names[index]} ({truth[index]:#x}: {what})",
            outcome=outcome,
            truth=names,
            found=self._names(found),
        )

    def _names(self, stack):
        return [self.program.describe(address, index > 0) for index, address in enumerate(stack)]


class StepUnwinder:
    """Passes a step to ebpfprof's unwinder as a sample, as BPF would."""

    def __init__(self, path, methods, machine, initial_sp):
        self._machine = machine
        self._initial_sp = initial_sp
        self._unwinder = Unwinder(methods=methods)
        self._images = Images(FilesByPath())
        self._space = AddressSpace(_THREAD.pid, self._images)
        with path.open("rb") as file:
            code = [segment for segment in segments_of(ELFFile(file)) if segment.is_code]
        for address, size, offset, *_ in code:
            end = address + size + PAGE - 1 & -PAGE
            self._space.add(mapped(address & -PAGE, end, path, offset & -PAGE))

    def walk(self, step):
        """The PC followed by the return addresses, and the name of the outcome."""
        sample = Sample(
            time=0,
            weight=1,
            thread=_THREAD,
            kernel_stack=b"",
            machine=self._machine,
            registers=step.registers,
            stack=[MemoryChunk(step.stack_address, step.stack)],
            initial_sp=self._initial_sp,
        )
        walk = self._unwinder.walk(sample, self._space)
        sites = self._unwinder.table.sites
        found = [sites[number].address + 1 for number in memoryview(walk.sites).cast("i")]
        if found:
            found[0] -= 1  # only a caller's site is one byte before its address
        return tuple(found), str(walk.outcome)

    def close(self):
        self._images.close()
