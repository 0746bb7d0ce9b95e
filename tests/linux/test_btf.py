"""The reader of BTF, on this kernel's and on damaged input."""

import json
import re
from pathlib import Path
from struct import pack

import pytest

from ebpfprof.capture.bpf.kernel_layout import KERNEL_BTF, layout_from_btf
from ebpfprof.linux.btf import Btf

from support.tools import run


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


@pytest.mark.parametrize("size", [3, 99], ids=["cut", "a structure that contains itself"])
def test_damaged_btf_gives_no_layout(tmp_path, size):
    types = pack("<6I", 1, 4 << 24 | 1, 8, 0, 1, 0)
    content = pack("<4x5I", 24, 0, len(types), len(types), 13) + types + b"\0task_struct\0"
    (tmp_path / "btf").write_bytes(content[:size])
    assert layout_from_btf(str(tmp_path / "btf")) is None
