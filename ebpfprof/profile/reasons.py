"""What the REASON in a root frame `[incomplete: REASON]` means, and what can be done."""

MEANINGS = {
    "no-table": "no table that --unwind allows covers the code; its debug file may have one",
    "no-entry": "the unwind table leaves this function out; its debug file may not",
    "cannot-unwind": "the function was built without -funwind-tables; install its debug file",
    "corrupt-table": "the file's unwind table is damaged; reinstall the file",
    "unsupported-opcode": "the unwind table uses an instruction that no standard defines",
    "unsupported-personality": "the unwind table uses a model that EHABI does not define",
    "table-disagrees": "the unwind table does not describe the code; install the debug file",
    "code-unclear": "the instructions do not show where the caller is; add --unwind methods",
    "file-unreadable": "the mapped file is deleted or not readable; a replay takes --sysroot",
    "unknown-register": "the unwind table needs a register that a callee did not save",
    "bad-sp": "the unwind table leads to an impossible stack pointer",
    "bad-fp": "the frame pointer register holds something else; add --unwind methods",
    "bad-pc": "a return address lies outside all code; the unwind table may be wrong",
    "stack-unreadable": "the callers are swapped out or lie on another stack",
    "copy-limit": "the stack is larger than the copy; raise --stack-limit",
    "too-deep": "the stack has more frames than a profile holds",
    "probed": "another tool's uprobe hides the caller; record while that tool is not running",
    "unsupported-cpu": "the process runs code for a CPU that ebpfprof cannot unwind",
    "not-captured": "the event was counted, but its stack could not be copied in time",
    "runtime-unreadable": "the language runtime's records were changing, or already gone",
    "runtime-unsupported": "ebpfprof cannot read this runtime's frames; native frames are correct",
    "runtime-late": "the interpreter had only just started; let it run longer, or attach later",
    "no-jit-map": "no perf map names the generated code; have its runtime write one",
    "frozen-frames": "a virtual thread's older callers are on Java's heap, which is not read",
    "unknown-function": "the runtime's record of a function was changing or gone; record longer",
    "caller-guessed": "generated code was unlisted or gone, and may hide its caller; use a jitdump",
    "not-in-jit-map": "the runtime's perf map or jitdump leaves this code out",
    "lost": "the ring buffer was full; raise --ring-size or lower -F",
    "mappings-lost": "records of the process's mappings were lost, so its code is not known",
    "internal-error": "unwinding this sample failed; EBPFPROF_DEBUG=1 shows a traceback to report",
    "file-stalled": "the file system of a mapped file did not answer in time",
}


def reason_in(name: str) -> str:
    """Empty for the name of any other frame."""
    reason = name.removeprefix("[incomplete: ")
    return reason[:-1] if reason != name and reason.endswith("]") else ""
