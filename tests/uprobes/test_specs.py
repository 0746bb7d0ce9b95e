"""uprobes/specs.py against bpf/probe_specs.h."""

from ebpfprof.uprobes import specs

from support.probing import assert_c_values


def test_python_agrees_with_the_header():
    prefixes = ("EVENT_", "ALLOC_", "MAX_")
    values = {
        "sizeof(struct probe_spec)": specs.SPEC_BYTES,
        **{action.name: action.value for action in specs.ProbeAction},
        **{name: value for name, value in vars(specs).items() if name.startswith(prefixes)},
    }
    assert_c_values("probe_specs.h", values)
