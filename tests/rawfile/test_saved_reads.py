"""A replay reads what the recording read, even if that changed within one event."""

from ebpfprof.events import FilePiece
from ebpfprof.rawfile.reads import SavedJitFiles, SavedMemory


def test_memory_that_was_read_twice_changes_as_it_did():
    memory = SavedMemory()
    for data in (b"old!", b"new!", b"last"):
        memory.add(7, 4096, 4, data)
    assert [memory.read(7, 4096, 4) for _ in range(2)] == [b"old!", b"new!"]
    assert memory.read(7, 4097, 2) == b"as"
    memory.add(7, 4096, 4, b"over")
    memory.end_event()
    assert memory.read(7, 4096, 4) == b"over"


def test_a_read_in_the_middle_of_a_file_keeps_the_time_of_its_end():
    files = SavedJitFiles()
    files.add(7, "dump", 0, FilePiece(time=100, size=6, data=b"abcdef"))
    files.add(7, "dump", 1, FilePiece(time=200, size=9, data=b"bc"))
    piece = files.read(7, "dump", 0, 1000)
    assert (piece.time, piece.data) == (100, b"abcdef")
