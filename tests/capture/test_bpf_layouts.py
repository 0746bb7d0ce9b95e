"""Python's offsets, sizes and constants agree with bpf/records.h."""

from ebpfprof import events
from ebpfprof.capture import options, records
from ebpfprof.capture.bpf import kernel_layout, maps, pid_filter, programs
from ebpfprof.capture.bpf.kernel_layout import KernelLayout
from ebpfprof.capture.bpf.loaders import OWN_SETTINGS, BpfSettings
from ebpfprof.pipeline import copy_hints
from ebpfprof.runtimes.listing import lister, lists

from support.tools import REPOSITORY, run


def test_python_agrees_with_records_h():
    fields = ["time", "weight", "pid", "arch", "flags", "kernel_frames", "initial_sp", "copy_end"]
    fields += ["cgroup", "registers"]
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
        "sizeof(struct counts)": maps.COUNTS_BYTES,
        **{f"offsetof(struct counts, {f})": 8 * n for n, f in enumerate(maps.COUNTER_NAMES)},
        "sizeof(struct loss_key)": maps.LOSS_KEY_BYTES,
        "sizeof(struct loss)": maps.LOSS.size,
        "sizeof(struct stack_page)": maps.STACK_PAGE.size,
        "sizeof(struct large_frame)": copy_hints.LARGE_FRAME.size,
        "FRAME_MARGIN": copy_hints.FRAME_MARGIN,
        "sizeof(struct new_process)": maps.NEW_PROCESS.size,
        "sizeof(struct cgroup_move)": maps.CGROUP_MOVE.size,
        "sizeof(struct program)": maps.PROGRAM.size,
        "sizeof(struct recent_program)": maps.RECENT_PROGRAM.size,
        **{
            name: getattr(pid_filter, name)
            for name in ("SCOPE_MARKED", "SCOPE_CGROUP", "SCOPE_ALL")
        },
        "SAMPLE_CUT": records.SAMPLE_CUT,
        "SAMPLE_HINTED": records.SAMPLE_HINTED,
        "SLOT_OVERHEAD": programs.SLOT_OVERHEAD,
        **{name: tag for name, tag in vars(events).items() if name.startswith("SECTION_")},
        "SENT_HASHES": maps.SENT_HASHES,
        "sizeof(struct known_thread)": programs.KNOWN_THREAD_BYTES,
        "sizeof(struct runtime_file)": lister.RUNTIME_FILE.size,
        "sizeof(struct runtime_file) + 0": programs.RUNTIME_FILE_BYTES,
        "sizeof(struct process_runtimes)": lister.PROCESS_RUNTIMES.size,
        "sizeof(struct process_runtimes) + 0": programs.PROCESS_RUNTIMES_BYTES,
        "sizeof(struct listed_frame)": lists.FRAME_BYTES,
        "sizeof(struct frame_list) - sizeof(struct section)": lists.HEAD_BYTES,
        **{n: getattr(lister, n) for n in ("FILE_HEAD_BYTES", "LAYOUT_BYTES", "LIST_TAGS")},
        **{n: value for n, value in vars(lists).items() if "LIST" in n},
        "MAX_STACK_LIMIT": options.MAX_STACK_LIMIT,
        "PIDS_PER_BLOCK": pid_filter.PIDS_PER_BLOCK,
        "TARGET_SAMPLE": pid_filter.SAMPLE,
        "TARGET_CHILDREN": pid_filter.CHILDREN,
        "TARGET_AFTER_EXEC": pid_filter.AFTER_EXEC,
    }
    headers = ("stddef.h", "loader.h", "records.h")
    source = "".join(f'#include "{name}"\n' for name in headers) + "".join(
        f'_Static_assert({claim} == {value}, "{claim}");\n' for claim, value in claims.items()
    )
    assert run("gcc", "-fsyntax-only", f"-I{REPOSITORY}/bpf", "-xc", "-", input=source) == ""
