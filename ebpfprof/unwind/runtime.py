"""The protocol by which a language runtime supplies a walk with rules and named frames."""

# Compiled with mypyc.

from mypy_extensions import mypyc_attr

from ebpfprof.events import Mapped, Sample
from ebpfprof.native import i64
from ebpfprof.unwind.frame import Registers, StackMemory
from ebpfprof.unwind.frame_list import FrameList
from ebpfprof.unwind.gaps import MissingFrames, first_of
from ebpfprof.unwind.rule import Rule
from ebpfprof.unwind.sites import ImageSites, Site


@mypyc_attr(acyclic=True)
class Cursor:
    """The frame at which a walk stands."""

    def __init__(
        self, sample: Sample, registers: Registers, stack: StackMemory, sites: ImageSites
    ) -> None:
        self.sample = sample
        self.registers = registers
        self.stack = stack
        self.pc: i64 = 0
        self.sp: i64 = 0
        self.is_interrupted = True  # or else the PC is a return address
        self.sites = sites  # of the image that the PC lies in
        self.offset: i64 = 0  # of the PC in that image
        self.callee: Site | None = None
        self.gap: MissingFrames | None = None  # of the walk so far

    def mark(self, gap: MissingFrames) -> None:
        """This frame lacks its name, or stands for frames that are missing."""
        self.gap = first_of(self.gap, gap)

    def native_site(self) -> Site:
        """What the file's own tables make of the frame."""
        if self.is_interrupted or self.callee is None:
            return self.sites.interrupted_at(self.offset)
        return self.sites.caller_of(self.callee, self.offset)


@mypyc_attr(allow_interpreted_subclasses=True)
class Runtime:
    """One process's. A compiler answers `site_at`, and an interpreter `weave`."""

    def handles(self, sites: ImageSites) -> bool:
        """False if it need not be asked about those of an image's frames that have plain rules."""
        return False

    def site_at(self, cursor: Cursor) -> Site | None:
        """None for a frame that is not this runtime's."""
        return None

    def rule_for(self, site: Site, cursor: Cursor) -> Rule:
        """Asked right after `site_at`, since the way out of a frame may depend on its content."""
        return site.rule

    def merges_frames(self) -> bool:
        """A walk keeps its trail only if one of the process's runtimes does."""
        return False

    def merge_frames(self, sample: Sample, frame_list: FrameList) -> FrameList | None:
        """Adds the frames that have no place of their own on the machine's stack."""
        return None

    def gap_in(self, sample: Sample, frame_list: FrameList) -> MissingFrames | None:
        """What the woven trail still lacks. A compiler marks the cursor instead."""
        return None

    def prefetch(self, sample: Sample) -> bool:
        """Reads the memory that a replay will ask for. False if only a walk can tell which."""
        return False

    def can_wait(self) -> bool:
        """Whether a sample that is read a second late comes out the same."""
        return False

    def follow(self, mapped: Mapped) -> None:
        """The process has made more memory executable."""

    def forked(self, pid: int) -> "Runtime | None":
        """None if it is to be found anew in the child."""
        return None

    def close(self) -> None:
        """The process has ended or started another program, or the recording is over."""
