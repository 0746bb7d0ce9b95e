"""Code that its process copies or checks gets no probe."""

import pytest

from ebpfprof.uprobes.planning.sites import probe_sites_of

from support.probing import functions_of
from support.runtimes import conda
from support.tools import assemble

STARTS_A_WORKER = """
const {Worker} = require('worker_threads');
console.log('ready');
process.stdin.once('data', () => new Worker('JSON.parse("1")', {eval: true})
  .on('exit', () => { console.log('finished'); process.exit(0); }));
"""


@pytest.fixture(scope="module")
def node():
    return conda("nodejs=26") / "bin" / "node"


def test_v8s_builtins(tracer, node):
    traced = tracer.record("--func", "Builtins_*", "uv_run", "--", node, "-p", "1+1")
    assert (traced.stdout, traced.counts.keys()) == (b"2\n", {"uv_run"})
    assert "has no probe: V8 copies its code" in traced.stderr


def test_v8s_builtins_in_a_process_that_starts_workers(tracer, node):
    target = tracer.spawn_ready(node, "--interpreted-frames-native-stack", "-e", STARTS_A_WORKER)
    process = tracer.start_recording("--func", "Builtins_*", "uv_run", "--pid", target.pid)
    assert (target.communicate(b"!")[0], target.returncode) == (b"finished\n", 0)
    assert tracer.finish(process).counts.keys() == {"uv_run"}


@pytest.mark.live
def test_code_that_is_moved_to_huge_pages(tracer, build):
    """The option is node's, and is recognised in any program's arguments."""
    refusal = tracer.refusal("--func", "middle", "--", build("chain.c"), "--use-largepages=on")
    assert "with --use-largepages=on the program copies its code" in refusal


@pytest.mark.live
def test_section_that_the_program_copies(tracer, build):
    traced = tracer.record("--func", "t_*", "--", build("copies_code.c"))
    assert (traced.stdout, traced.counts) == (b"42\n", {"t_stays": 1})
    assert "t_template has no probe: the program asks where section stencil ends" in traced.stderr


@pytest.mark.parametrize(
    ("first", "inside", "last", "flags"),
    [
        ("v8_Default_embedded_blob_code_", "Builtins_Add", "unrelated", ()),
        (".globl _ZN2v88internal1fEv; _ZN2v88internal1fEv", "Builtins_Add", "unrelated", ("-s",)),
        ("JIT_PatchedCodeStart", "JIT_WriteBarrier", "JIT_PatchedCodeLast", ()),
        ("JIT_PatchedCodeStart", "FixupPrecodeCode", "FixupPrecodeCode_End", ()),
        ("BORINGSSL_bcm_text_start", "SHA256", "BORINGSSL_bcm_text_end", ()),
    ],
)
def test_only_the_region_is_refused(tmp_path, first, inside, last, flags):
    def function(name):
        return f".globl {name}; .type {name}, @function; {name}: ret; .size {name}, 1"

    text = f"{first}: nop; {function(inside)}; {last}: nop; {function('outside')}"
    library = assemble(text, tmp_path / "libengine.so", *flags)
    with functions_of(library) as functions:
        matched = functions.matching([inside, "outside"])
        refusals = {each.name: probe_sites_of(each, functions).refusal for each in matched}
    assert "its code" in refusals[inside]
    assert refusals["outside"] == ""
