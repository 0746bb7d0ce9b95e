"""An internal error costs only the stack of the sample that caused it."""

from ebpfprof.capture.options import CaptureOptions
from ebpfprof.events import Executed
from ebpfprof.pipeline.loop import Pipeline
from ebpfprof.pipeline.mode import mode_for
from ebpfprof.pipeline.options import PipelineInputs, UnwindOptions

from support.synthetic import BASE, SP, FilesByPath, mapped, sample
from support.tools import system_library

RIP, RSP = 16, 7


class FailingFiles(FilesByPath):
    def open_mapped(self, mapped, pid):
        if mapped.path == "/fails":
            raise ZeroDivisionError
        return super().open_mapped(mapped, pid)


def test_a_sample_that_raises_keeps_its_weight_and_the_others_their_stacks():
    warnings = []
    options = UnwindOptions(log=warnings.append)
    pipeline = Pipeline(
        PipelineInputs(FailingFiles(), options.debug_search()), mode_for(CaptureOptions()), options
    )
    libc = mapped(BASE, BASE + (1 << 24), system_library("libc.so.6"))
    pcs = [BASE + 0x30000, 0x1000, 0x1000, BASE + 0x30000]
    pipeline.feed([Executed(0, 1), libc, mapped(0x1000, 0x2000, "/fails")])
    pipeline.feed(sample({RIP: pc, RSP: SP}, SP, bytes(256)) for pc in pcs)
    profile = pipeline.flush(0, 1).profile

    counts = {dict(each.labels)["unwind"]: each.values[0] for each in profile.samples}
    assert counts.pop("internal-error") == 2
    assert sum(counts.values()) == 2
    [line] = warnings
    assert "ZeroDivisionError" in line
