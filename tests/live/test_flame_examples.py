"""The commands of docs/flame-graph.md, as they stand there."""

import os
import re

from support.pictures import encoded, shop
from support.profiler import EBPFPROF
from support.tools import REPOSITORY, run


def test_the_examples_write_their_files(tmp_path):
    for name in ("profile", "before", "after"):
        (tmp_path / f"{name}.pb.gz").write_bytes(encoded(shop(), ".pb.gz"))
    page = (REPOSITORY / "docs/flame-graph.md").read_text()
    examples = re.findall(r"^(?:sudo )?ebpfprof (.+)", page, re.MULTILINE)
    assert len(examples) == 3
    for example in examples:
        words = example.replace("1234 -d 30", f"{os.getpid()} -d 100ms").split()
        run(EBPFPROF, *words, cwd=tmp_path)
        for name in re.findall(r"-o (\S+)", example):
            text = (tmp_path / name).read_text()
            assert text.endswith(f"</{name.partition('.')[2]}>\n")
            assert "--pid" in words or "vfs_write" in text
            (tmp_path / name).unlink()
