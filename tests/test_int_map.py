"""IntMap, compared with a dict."""

from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.int_map import IntMap

# Small ones repeat, and multiples of a large power of two agree in all their low bits.
KEYS = st.one_of(
    st.integers(0, 40), st.integers(0, (1 << 63) - 1), st.integers(0, 99).map(lambda n: n << 32)
)


@given(st.lists(KEYS, max_size=200), st.lists(KEYS))
def test_it_behaves_like_a_dict(keys, other_keys):
    ours, theirs = IntMap(), {}
    for value, key in enumerate(keys):
        ours.put(key, value)
        theirs[key] = value
    assert ours.count == len(theirs)
    assert sorted(ours.values()) == sorted(theirs.values())
    even = ours.only(lambda value: value % 2 == 0)
    for key in [*keys, *other_keys, -1]:
        assert ours.get(key) == theirs.get(key)
        assert even.get(key) == (None if theirs.get(key, 1) % 2 else theirs[key])
