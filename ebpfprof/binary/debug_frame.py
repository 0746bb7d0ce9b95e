""".debug_frame, which has no index and may be compressed, and so is read whole."""

# Compiled with mypyc.

from ebpfprof.binary.compression import debug_section, section_content
from ebpfprof.binary.cursor import Cursor
from ebpfprof.binary.elf import BadFileError, Elf
from ebpfprof.binary.frame_table import FrameTable, Index


class DebugFrame(FrameTable):
    """Positions in it are offsets from its start. It does not need its file to stay open."""

    def __init__(self, content: bytes | None, word_size: int, code_start: int) -> None:
        super().__init__(word_size)
        self._content = content or b""
        self._code_start = code_start
        self._is_cut = content is None

    def footprint(self) -> int:
        return super().footprint() + len(self._content)

    def _read(self, position: int, size: int) -> bytes:
        return self._content[position : position + size]

    def _cie_position(self, entry: Cursor) -> int | None:
        size = 4 if entry.position == 4 else 8  # 64-bit DWARF has a longer length before it
        position = entry.unsigned(size)
        return None if position == (1 << 8 * size) - 1 else position

    def _read_index(self) -> Index:
        return self._scan(0, len(self._content), self._code_start)


def debug_frame(elf: Elf) -> DebugFrame | None:
    section = debug_section(elf, "frame")
    if section is None:
        return None
    try:
        content = section_content(elf, section)
    except BadFileError:
        content = None
    code_start = min([segment.address for segment in elf.code_segments()], default=0)
    return DebugFrame(content, elf.word_size, code_start)
