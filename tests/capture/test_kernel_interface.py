"""Python's idea of the C header, the kernel's structures and the ring, against the real ones."""

import errno
import json
import mmap
import os
import re
from pathlib import Path
from struct import pack

import pytest

from ebpfprof import events
from ebpfprof.capture import options, preflight, records
from ebpfprof.capture.bpf import kernel_layout, maps, pid_filter, programs
from ebpfprof.capture.bpf import kernel_layout as layout
from ebpfprof.capture.bpf import maps as losses
from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF, KernelLayout
from ebpfprof.capture.bpf.loaders import OWN_SETTINGS, BpfSettings
from ebpfprof.capture.rings import perf_events
from ebpfprof.capture.rings.ring import BpfRing
from ebpfprof.capture.rings.sideband import SidebandDecoder
from ebpfprof.capture.tracking.cgroups import MOVE
from ebpfprof.linux.btf import Btf
from ebpfprof.runtimes.cpython import remote
from ebpfprof.runtimes.cpython.builds import Offsets
from ebpfprof.uprobes import specs

from support.tools import REPOSITORY, run


def test_python_agrees_with_records_h():
    fields = [
        "time",
        "weight",
        "pid",
        "arch",
        "flags",
        "kernel_frames",
        "initial_sp",
        "copy_end",
        "cgroup",
        "registers",
    ]
    own = [f"own[{n}]" for n in range(OWN_SETTINGS)]
    settings = [*BpfSettings._fields[:-2], *own, *KernelLayout._fields]
    claims = {
        **{f"offsetof(struct sample, {f})": getattr(records, f.upper()) for f in fields},
        **{f"offsetof(struct settings, {f})": 4 * n for n, f in enumerate(settings)},
        "sizeof(struct settings)": 4 * len(settings),
        "sizeof(struct sample)": records.SAMPLE_BYTES,
        "sizeof(struct probe_event)": records.PROBE_EVENT_BYTES,
        "sizeof(struct section)": records.SECTION_BYTES,
        "offsetof(struct section, size)": records.SECTION_SIZE,
        "offsetof(struct section, tag)": records.SECTION_TAG,
        "sizeof(struct state)": kernel_layout.STATE.size,
        "sizeof(struct counts)": maps.COUNTS.size,
        **{f"offsetof(struct counts, {f})": 8 * n for n, f in enumerate(maps.FIELDS)},
        "sizeof(struct loss_key)": losses.LOSS_KEY_BYTES,
        "sizeof(struct loss)": losses.LOSS.size,
        "sizeof(struct stack_page)": programs.STACK_PAGE.size,
        "sizeof(struct newcomer)": programs.NEWCOMER.size,
        "sizeof(struct cgroup_move)": MOVE.size,
        "sizeof(struct program)": programs.PROGRAM_KEY_BYTES,
        **{
            name: getattr(pid_filter, name)
            for name in ("SCOPE_MARKED", "SCOPE_CGROUP", "SCOPE_ALL")
        },
        "SAMPLE_CUT": records.SAMPLE_CUT,
        "SAMPLE_HINTED": records.SAMPLE_HINTED,
        "SLOT_OVERHEAD": programs.SLOT_OVERHEAD,
        **{name: tag for name, tag in vars(events).items() if name.startswith("SECTION_")},
        "MAX_PYTHON_FRAMES": remote.MAX_FRAMES,
        "TOLD_STAMPS": programs.TOLD_STAMPS,
        "sizeof(struct known_thread)": programs.KNOWN_THREAD_BYTES,
        "sizeof(struct interpreter)": programs.INTERPRETER_BYTES,
        "sizeof(struct python_frame)": remote.FRAME.size,
        **{f"offsetof(struct interpreter, {f})": 16 + 2 * n for n, f in enumerate(Offsets._fields)},
        "MAX_STACK_LIMIT": options.MAX_STACK_LIMIT,
        "PIDS_PER_BLOCK": pid_filter.PIDS_PER_BLOCK,
        "TARGET_SAMPLE": pid_filter.SAMPLE,
        "TARGET_CHILDREN": pid_filter.CHILDREN,
        "TARGET_AFTER_EXEC": pid_filter.AFTER_EXEC,
        "sizeof(struct recipe)": specs.SPEC_BYTES,
        **{action.name: action.value for action in specs.ProbeAction},
        **{n: v for n, v in vars(specs).items() if n.startswith(("NOTE_", "ASKED_", "MAX_"))},
    }
    headers = ("stddef.h", "loader.h", "records.h", "recipes.h")
    source = "".join(f'#include "{name}"\n' for name in headers) + "".join(
        f'_Static_assert({claim} == {value}, "{claim}");\n' for claim, value in claims.items()
    )
    assert run("gcc", "-fsyntax-only", f"-I{REPOSITORY}/bpf", "-xc", "-", input=source) == ""


def test_btf_offsets_agree_with_bpftool():
    types = json.loads(run("bpftool", "-j", "btf", "dump", "file", KERNEL_BTF))["types"]
    btf = Btf(Path(KERNEL_BTF).read_bytes())
    offsets = {}
    for struct in ("task_struct", "thread_struct", "pid"):
        members = next(t for t in types if (t["kind"], t["name"]) == ("STRUCT", struct))["members"]
        offsets |= {
            f"{struct}.{m['name']}": m["bits_offset"] for m in members if m["name"] != "(anon)"
        }
    assert len(offsets) > 100
    assert {path: btf.bit_offset(path) for path in offsets} == offsets
    nested = offsets["task_struct.thread"] + offsets["thread_struct.fsbase"]
    assert btf.bit_offset("task_struct.thread.fsbase") == nested
    for missing in ("task_struct.nothing", "nothing.at_all"):
        with pytest.raises(LookupError, match=re.escape(missing)):
            btf.bit_offset(missing)


class RingWriter:
    """Plays the kernel: a page for each position, and then the data."""

    SIZE = 4096

    def __init__(self):
        self.fd = os.memfd_create("ring")
        os.ftruncate(self.fd, 2 * mmap.PAGESIZE + self.SIZE)
        self.memory = mmap.mmap(self.fd, 0)
        self.position = 0

    def write(self, record, busy=False):
        for n, byte in enumerate(pack("<II", len(record) | busy << 31, 0) + record):
            self.memory[2 * mmap.PAGESIZE + (self.position + n) % self.SIZE] = byte
        self.position += 8 + len(record) + -len(record) % 8
        self.memory[mmap.PAGESIZE : mmap.PAGESIZE + 8] = pack("<Q", self.position)


def test_ring_records_wrap_around_and_wait_while_busy():
    writer = RingWriter()
    ring = BpfRing(writer.fd, writer.SIZE)
    for size in range(1, 3000, 97):
        record = bytes(n % 251 for n in range(size))
        writer.write(record)
        assert ring.next_record() is None, "not in this batch"
        ring.begin_batch()
        assert ring.next_record() == record
        assert writer.memory[:8] == pack("<Q", writer.position)
    writer.write(b"half", busy=True)
    ring.begin_batch()
    assert (ring.next_record(), ring.has_ended_batch()) == (None, False)
    ring.close()


def test_perfs_head_wraps_on_a_32_bit_kernel(monkeypatch):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    memory[1024:1040] = pack("<QQ", 8, 2**32 - 8)  # data_head, data_tail
    memory[-8:], memory[mmap.PAGESIZE : mmap.PAGESIZE + 8] = b"up to 4G", b" and on."
    monkeypatch.setattr(
        perf_events, "_open_side_band", lambda *_: (os.memfd_create("ring"), memory)
    )
    cpu = perf_events._Cpu(0, options.CaptureOptions(mode="heap"))
    assert [cpu.take_records(), cpu.take_records()] == [b"up to 4G and on.", b""]
    cpu.close()


@pytest.mark.parametrize(
    ("count", "samples_mib", "side_band_kib"),
    [(1, 8, 512), (64, 16, 512), (96, 32, 256), (192, 64, 128), (256, 64, 128), (384, 128, 128)],
)
def test_rings_suit_the_number_of_cpus(monkeypatch, count, samples_mib, side_band_kib):
    monkeypatch.setattr(programs.perf, "cpus", lambda _: range(count))
    assert programs._ring_bytes(options.CaptureOptions(), False) == samples_mib << 20
    assert perf_events._ring_bytes(count) == side_band_kib << 10


@pytest.mark.parametrize(
    ("asked", "is_slow", "mib"), [(0, True, 32), (3 << 20, True, 4), (64 << 10, False, 2)]
)
def test_a_ring_for_a_slow_machine_or_of_an_asked_size(asked, is_slow, mib):
    assert (
        programs._ring_bytes(options.CaptureOptions(ring_size=asked), False, is_slow) == mib << 20
    )


def test_only_the_exit_inside_an_exec_is_dropped():
    def executed(time):
        return pack("<IHHII8sQ", 3, 1 << 13, 32, 7, 7, b"su", time)

    def exited(time):
        return pack("<IHHIIIIQQ", 4, 0, 40, 7, 1, 7, 1, time, time)

    def mapped(time):
        return pack("<IHHIIQQ40x8sQ", 10, 0, 88, 7, 7, 4096, 4096, b"//anon", time)

    targets = pid_filter.PidFilter(mmap.mmap(-1, 8))
    targets.set(7, pid_filter.FAMILY)
    side_band = SidebandDecoder(targets, None)
    # Each CPU's records come together, and a reading may fall anywhere.
    readings = [mapped(3) + executed(1) + exited(2) + executed(4), exited(5), mapped(6) + exited(7)]
    assert [event.time for each in readings for event in side_band.decode(each)] == [1, 3, 4, 6, 7]


@pytest.mark.parametrize(("version", "cure"), [((5, 10), "SYS_RESOURCE"), ((5, 11), "IPC_LOCK")])
def test_what_lifts_the_limit_on_locked_memory(monkeypatch, version, cure):
    monkeypatch.setattr(preflight, "kernel_version", lambda: version)
    monkeypatch.setattr(preflight.resource, "getrlimit", lambda _: (65536, 65536))
    assert cure in str(preflight.explain_refusal(OSError(errno.EPERM, "not permitted")))


@pytest.mark.parametrize("size", [3, 99], ids=["cut", "a structure that holds itself"])
def test_btf_that_cannot_be_followed(tmp_path, size):
    types = pack("<6I", 1, 4 << 24 | 1, 8, 0, 1, 0)
    content = pack("<4x5I", 24, 0, len(types), len(types), 13) + types + b"\0task_struct\0"
    (tmp_path / "btf").write_bytes(content[:size])
    assert layout.layout_from_btf(str(tmp_path / "btf")) is None
