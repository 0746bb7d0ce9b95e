"""The tree of stacks, and the pprof writer's use of it."""

import gzip

from hypothesis import given, strategies

from ebpfprof.profile import pprof
from ebpfprof.profile.model import Function, Location, PackedStack, Profile, Sample, ValueType, pack
from ebpfprof.profile.stack_tree import StackTree

STACKS = strategies.lists(strategies.lists(strategies.integers(0, 3), max_size=6), max_size=40)


@given(STACKS)
def test_each_distinct_stack_has_one_node(stacks):
    tree = StackTree()
    nodes = [tree.node_of(stack) for stack in stacks]
    assert [tree.frames(node) for node in nodes] == stacks
    assert [tree.node_of(stack) for stack in stacks] == nodes
    assert tree.frames_in(nodes[:3]) == {frame for stack in stacks[:3] for frame in stack}
    for stack, node in zip(stacks, nodes, strict=True):
        added = len(stack) - len(stacks[0])
        is_ancestor = added >= 0 and stack[added:] == stacks[0]
        assert tree.distance(node, nodes[0]) == (added if is_ancestor else -1)


@given(STACKS, strategies.randoms())
def test_stacks_in_a_tree_are_written_like_plain_ones(stacks, rng):
    locations = [Location(Function(str(n), str(n)), None, n) for n in range(204)]
    stacks = [list(range(4, 204)), *stacks]  # so that some ids take two bytes
    tree = StackTree()
    for stack in rng.sample(stacks, len(stacks)):
        tree.node_of(stack[1:])
    in_tree = [PackedStack(pack(s[:1]), locations, tree, tree.node_of(s[1:])) for s in stacks]
    plain = [[locations[number] for number in stack] for stack in stacks]

    def written(stacks):
        unit, samples = ValueType("samples", "count"), [Sample(s, (1,), ()) for s in stacks]
        profile = Profile((unit,), 0, unit, 1, 0, 0, [], samples)
        return gzip.decompress(b"".join(pprof.encode(profile)))

    assert [stack.unpacked() for stack in in_tree] == plain
    assert written(in_tree) == written(plain)
