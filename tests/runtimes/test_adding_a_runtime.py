"""A toy runtime, written as CONTRIBUTING.md describes. This module is its `runtime.py`."""

import re
from contextlib import closing

from ebpfprof.arch.x86_64 import RIP, RSP
from ebpfprof.events import Executed, Exited, Forked, Section
from ebpfprof.process.images import Images
from ebpfprof.process.table import ProcessTable
from ebpfprof.profile.model import Function, Line
from ebpfprof.runtimes.context import RuntimeContext
from ebpfprof.runtimes.manager import RuntimeManager
from ebpfprof.runtimes.registry import DETECTORS, Detector
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.runtime import Runtime
from ebpfprof.unwind.unwinder import Unwinder

from support.synthetic import BASE, SP, FilesByPath, mapped, sample, words
from support.tools import run

SECTION_TOY = 200  # the name of the running function, as the toy's BPF header would copy it
DETECTOR = Detector(__name__, re.compile(r"/libtoy\.so$"))


def detect(image, warn):
    return lambda context, space, mapping: ToyRuntime(context)


class ToyRuntime(Runtime):
    def __init__(self, context):
        self.context = context
        self.is_closed = False

    def merges_frames(self):
        return True

    def merge_frames(self, sample, frame_list):
        name = sample.section(SECTION_TOY).decode()
        site = self.context.make_site("[jit]", [Line(Function(name, name), 7)], Rule("toy"))
        merged = frame_list.new_builder()
        merged.add_runtime_site(site, frame_list.sp(0))
        merged.copy_from(frame_list, 0, frame_list.count)
        return merged.frame_list(frame_list.outcome)

    def forked(self, pid):
        return ToyRuntime(self.context)

    def close(self):
        self.is_closed = True


def test_a_toy_runtime_is_detected_adds_frames_and_follows_its_processes(tmp_path):
    library = tmp_path / "libtoy.so"
    run("gcc", "-shared", "-xc", "-", "-o", library, input="void evaluate(void) {}")
    with closing(Images(FilesByPath())) as images:
        processes, context = ProcessTable(images), RuntimeContext(None, None, with_lines=True)
        manager = RuntimeManager(processes, images, context, [*DETECTORS, DETECTOR])

        def feed(event):
            processes.apply(event)
            manager.on_process_event(event)

        feed(Executed(0, pid=1))
        feed(mapped(BASE, BASE + (1 << 20), library))
        feed(Forked(0, pid=2, tid=2, parent=1))
        [parent], [child] = manager.of(1), manager.of(2)
        assert manager.take_poll_hint().has_changed
        assert not manager.take_poll_hint().has_changed

        unwinder, sections = Unwinder(), [Section(SECTION_TOY, b"fibonacci")]
        taken = sample({RIP: BASE + 0x1000, RSP: SP}, SP, words(0), sections=sections)
        result = unwinder.walk(taken, processes.space_of(1), manager.of(1))
        toy, native = (unwinder.table.sites[n] for n in memoryview(result.sites).cast("i")[:2])
        assert (toy.location.function.name, native.image.path) == ("fibonacci", str(library))

        feed(Exited(0, pid=1, tid=1))
        assert (parent.is_closed, child.is_closed, manager.of(1)) == (True, False, [])
