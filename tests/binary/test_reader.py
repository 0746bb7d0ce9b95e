"""The byte reader, compared with Python's integers and with pyelftools."""

import pytest
from elftools.common.construct_utils import SLEB128, ULEB128
from hypothesis import given
from hypothesis import strategies as st

from ebpfprof.binary.elf import BadFileError
from ebpfprof.binary.reader import ByteReader


@given(st.lists(st.integers(0x80, 0xFF), max_size=8), st.integers(0, 0x7F))
def test_leb128(head, last):
    data = bytes([*head, last])
    assert ByteReader(data).uleb() == ULEB128("").parse(data)
    assert ByteReader(data).sleb() == SLEB128("").parse(data)


@given(st.binary(min_size=1, max_size=8), st.sampled_from([b"", bytes(8)]))
def test_fixed_size_integers_with_and_without_data_after_them(data, rest):
    assert ByteReader(data + rest).unsigned(len(data)) == int.from_bytes(data, "little")
    assert ByteReader(data + rest).signed(len(data)) == int.from_bytes(data, "little", signed=True)


@pytest.mark.parametrize(
    ("data", "method"),
    [
        (b"", "byte"),
        (b"\x80", "uleb"),
        (b"\x80" * 10 + b"\0", "uleb"),
        (b"\3ab", "block"),
        (b"\xff" * 8 + b"\x7fab", "block"),
        (b"ab", "string"),
        (b"\5\0\0\0ab", "length"),
    ],
)
def test_truncated_or_overlong_data(data, method):
    with pytest.raises(BadFileError):
        getattr(ByteReader(data), method)()
