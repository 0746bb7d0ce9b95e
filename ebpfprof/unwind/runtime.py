"""The interface by which a language runtime gives the unwinder rules and named frames."""

# Compiled with mypyc.

from mypy_extensions import mypyc_attr

from ebpfprof.events import Mapped, Sample
from ebpfprof.native import i64
from ebpfprof.process.space import AddressSpace
from ebpfprof.unwind.frame import Registers, StackMemory
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.outcome import MissingFrames, preferred_reason
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import ImageSites, RuleCache, Site


@mypyc_attr(acyclic=True)
class FrameCursor:
    """The frame that is being unwound."""

    def __init__(
        self,
        sample: Sample,
        registers: Registers,
        stack: StackMemory,
        sites: ImageSites,
        space: AddressSpace,
        rule_cache: RuleCache,
    ) -> None:
        self.sample = sample
        self.space = space
        self.rule_cache = rule_cache
        self.registers = registers
        self.stack = stack
        self.pc: i64 = 0
        self.sp: i64 = 0
        self.is_interrupted = True  # otherwise the PC is a return address
        self.sites = sites  # of the image that contains the PC
        self.offset: i64 = 0  # of the PC in that image
        self.callee: Site | None = None  # None in the leaf frame
        self.missing: MissingFrames | None = None  # of the stack trace so far
        self.repeatable_until: i64 = 0  # a time; see `Runtime.site_at`
        self.is_marked = False  # such a frame is never reused

    def mark(self, missing: MissingFrames) -> None:
        """Records that this frame has no name, or that frames are missing here."""
        self.missing = preferred_reason(self.missing, missing)
        self.is_marked = True

    def native_site(self) -> Site:
        """The frame's site according to the image's own unwind tables."""
        if self.is_interrupted or self.callee is None:
            return self.sites.interrupted_at(self.offset)
        return self.sites.caller_of(self.callee, self.offset)


@mypyc_attr(allow_interpreted_subclasses=True)
class Runtime:
    """A language runtime in one process. Every method is optional.

    If its frames are on the machine stack, it implements `handles` and `site_at`. If it keeps
    them elsewhere, as an interpreter does, it implements `merges_frames` and `merge_frames`.
    """

    def describe(self) -> str:
        """One or two sentences for `doctor --pid`: the runtime, its version, what stacks show."""
        return ""

    def handles(self, sites: ImageSites) -> bool:
        """Whether `site_at` must see every frame of this image, even those with a plain rule."""
        return False

    def site_at(self, cursor: FrameCursor) -> Site | None:
        """The frame's site, or None if the frame does not belong to this runtime.

        If the site and the rule follow from the PC and from the rule's slots alone, set
        `cursor.repeatable_until`. Samples up to that time may then reuse the frame unseen.
        """
        return None

    def rule_for(self, site: Site, cursor: FrameCursor) -> Rule:
        """Called right after `site_at`, because the rule may depend on the frame's content."""
        return site.rule

    def merges_frames(self) -> bool:
        """Whether to call `merge_frames` and `missing_frames_in`, which need each SP."""
        return False

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        """The stack trace with the runtime's frames added, or None to leave it unchanged."""
        return None

    def missing_frames_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        """What the merged stack trace still lacks. `site_at` uses `cursor.mark` instead."""
        return None

    def labels_of(self, sample: Sample) -> tuple[tuple[str, str], ...]:
        """Labels for the sample that was just unwound. They replace any of the same names."""
        return ()

    def prefetch(self, sample: Sample) -> bool:
        """Reads the memory that a replay will need. False if the sample must be unwound for it."""
        return False

    def can_wait(self) -> bool:
        """Whether a sample gives the same result if it is processed a second later."""
        return False

    def on_mapped(self, mapped: Mapped) -> None:
        """Called when the process makes more memory executable."""

    def forked(self, pid: int) -> "Runtime | None":
        """The runtime of a child process, or None to detect it again there."""
        return None

    def close(self) -> None:
        """Called at the process's exit or exec, or at the end of the recording."""
