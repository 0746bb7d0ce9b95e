"""Steps one build once, and unwinds its instructions in each trial."""

from contextlib import closing
from functools import cache

from oracle.builds import compile_build
from oracle.score import Failure, Grade, Score, grade, last_true_frame
from oracle.trace import trace
from oracle.trials import Scope, edited_file
from oracle.walker import Walker


class Judge:
    def __init__(self, build, folder, chapters):
        folder.mkdir(parents=True, exist_ok=True)
        self.build = build
        self.program = compile_build(build, folder)
        self.initial_sp, steps = trace(self.program, [str(build.number), *chapters])

        is_own, name_at = cache(self.program.is_own), cache(self.program.name_at)
        at_main = next(index for index, step in enumerate(steps) if name_at(step.pc) == "main")
        self._start_up_frames = len(steps[at_main].callers)
        self.steps = steps if build.judges_start_up else steps[at_main:]
        self._steps_in = {Scope.ALL: self.steps, Scope.OWN: [], Scope.LIBC: []}
        for step in self.steps:
            inner = [step.pc, *(address - 1 for address in step.callers[: -self._start_up_frames])]
            is_all_own = name_at(inner[-1]) == "main" and all(map(is_own, inner))
            self._steps_in[Scope.OWN if is_all_own else Scope.LIBC].append(step)

    def score(self, trial):
        path, machine = edited_file(self.program, trial), self.program.cpu.elf_machine
        score, failures = Score(), {}
        with closing(Walker(path, trial.methods, machine, self.initial_sp)) as walker:
            for step in self._steps_in[trial.scope]:
                truth, found, outcome = self._walk(walker, trial, step)
                result = grade(truth, found, outcome == "complete")
                score.grades[result] += 1
                if result is not Grade.COMPLETE:
                    key = (result, outcome, truth[last_true_frame(truth, found)])
                    if key not in failures:
                        failures[key] = self._failure(step, result, outcome, truth, found)
                    failures[key].count += 1
        score.failures += failures.values()
        return score

    def _walk(self, walker, trial, step):
        truth = (step.pc, *step.callers)
        try:
            found, outcome = walker.walk(step)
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
