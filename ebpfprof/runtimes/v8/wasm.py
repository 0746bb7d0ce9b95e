"""Finds WebAssembly code, which is outside the heap, and names it from its module's bytes.

    instance -> WasmModuleObject -> NativeModule -> WasmCode {module, instructions, size, index}

No constants describe these. Each link is the one field that leads to an object of the right shape.
"""

# Compiled with mypyc.

from bisect import bisect_right
from contextlib import suppress
from itertools import pairwise
from struct import unpack, unpack_from
from typing import Final

from ebpfprof.profile.model import Function
from ebpfprof.runtimes.v8.code import Code
from ebpfprof.runtimes.v8.heap import ADDRESS_MASK, PAGE_BYTES, Heap, HeapError, HeapObject
from ebpfprof.runtimes.v8.wasm_names import function_names

_INSTANCE_WORDS: Final = 48
_MODULE_WORDS: Final = 96
_CODE_BYTES: Final = 96
_MAX_CODES: Final = 1 << 17
_MAX_MODULES: Final = 32
_MAX_TREE_DEPTH: Final = 48
_MAGIC: Final = b"\0asm\1\0\0\0"
WRAPPER: Final = Function("(wasm wrapper)", "(wasm wrapper)")


def _is_pointer(word: int) -> bool:
    return PAGE_BYTES < word <= ADDRESS_MASK and not word & 7


class _Module:
    """A NativeModule. It lists its code in a std::map, and its newest code in a std::vector."""

    def __init__(self, heap: Heap, address: int, file: str) -> None:
        self._heap = heap
        self._address = address
        self._file = file
        words = self._words()
        self._wire_field = next((n for n, word in enumerate(words) if self._wire_at(word)), -1)
        if self._wire_field < 0:
            raise HeapError
        self.wire_pointer = words[self._wire_field]
        self._names = function_names(heap.read, *unpack("<QQ", heap.read(self.wire_pointer, 16)))
        self._heads: dict[int, bytes] = {}  # by the address of the WasmCode
        self._size_at = self._index_at = 0

    def is_alive(self) -> bool:
        try:
            return self._heap.word(self._address + 8 * self._wire_field) == self.wire_pointer
        except HeapError:
            return False

    def code_at(self, pc: int) -> Code | None:
        words = self._words()
        found = {*self._in_vector(words), *self._in_tree(words, pc)}
        heads = {at: self._heads.get(at) or self._head_at(at) for at in found}
        self._heads = heads = {at: head for at, head in heads.items() if head}
        rows = sorted([(int(unpack_from("<Q", head, 8)[0]), at) for at, head in heads.items()])
        index = bisect_right(rows, (pc + 1,)) - 1
        if index < 0:
            return None
        if not self._index_at:
            self._find_fields([(start, heads[at]) for start, at in rows])
        start, address = rows[index]
        head = self._head_at(address)
        if head[:16] != heads[address][:16]:  # freed, and another has its address
            self._heads = {}
            return None
        size, number = _int_at(head, self._size_at), _int_at(head, self._index_at)
        if pc >= start + size:
            return None
        name = self._names.get(number, f"wasm-function[{number}]")
        code = Code(start, start + size, [(address, head[:16])])
        code.stub = Function(name, name, self._file) if number >= 0 else WRAPPER
        return code

    def _words(self) -> tuple[int, ...]:
        return unpack(f"<{_MODULE_WORDS}Q", self._heap.read(self._address, 8 * _MODULE_WORDS))

    def _wire_at(self, word: int) -> bool:
        try:
            return _is_pointer(word) and self._heap.read(self._heap.word(word), 8) == _MAGIC
        except HeapError:
            return False

    def _head_at(self, address: int) -> bytes:
        """Empty unless a WasmCode of this module is there."""
        with suppress(HeapError):
            head = self._heap.read(address, _CODE_BYTES)
            if unpack_from("<Q", head)[0] == self._address:
                return head
        return b""

    def _in_vector(self, words: tuple[int, ...]) -> tuple[int, ...]:
        for start, end, limit in zip(words, words[1:], words[2:], strict=False):
            if (
                _is_pointer(start)
                and _is_pointer(end)
                and start < end <= limit <= start + 8 * _MAX_CODES
            ):
                with suppress(HeapError):
                    if self._head_at(self._heap.word(start)):
                        return unpack(
                            f"<{(end - start) // 8}Q", self._heap.read(start, end - start)
                        )
        return ()

    def _in_tree(self, words: tuple[int, ...], pc: int) -> list[int]:
        """The codes on the paths to `pc` and to the first code, which is a jump table."""
        for index, root in enumerate(words):
            with suppress(HeapError):
                if _is_pointer(root) and self._heap.word(root + 8) == self._address + 8 * index - 8:
                    codes = self._path(root, pc) + self._path(root, 0)
                    if self._head_at(codes[0]):
                        return codes
        return []

    def _path(self, node: int, key: int) -> list[int]:
        values: list[int] = []
        while node and len(values) < _MAX_TREE_DEPTH:
            left, right, own_key, value = unpack("<4Q", self._heap.read(node + 16, 32))
            values.append(value)
            node = left if key < own_key else right
        return values

    def _find_fields(self, rows: list[tuple[int, bytes]]) -> None:
        """The size is what separates neighbours. A jump table's index is -1."""
        pairs = [(head, after - start) for (start, head), (after, _) in pairwise(rows)]
        for size_at in range(24, _CODE_BYTES, 8):
            spare = [gap - _int_at(head, size_at) for head, gap in pairs]
            if (
                spare
                and 0 <= min(spare) < 64
                and all(_int_at(head, size_at) > 0 for _, head in rows)
            ):
                for index_at in range(size_at + 4, _CODE_BYTES, 4):
                    if min([_int_at(head, index_at) for _, head in rows]) == -1:
                        self._size_at, self._index_at = size_at, index_at
                        return
        raise HeapError


def _int_at(head: bytes, offset: int) -> int:
    return int(unpack_from("<i", head, offset)[0])


class WasmModules:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._modules: dict[int, _Module] = {}  # by the NativeModule's address, the last used last

    def code_at(self, pc: int, instance: int) -> Code | None:
        """`instance` is from the frame, or 0. Only known modules are searched without it."""
        for address, module in reversed(list(self._modules.items())):
            with suppress(HeapError):
                if not module.is_alive():
                    del self._modules[address]
                elif code := module.code_at(pc):
                    self._modules[address] = self._modules.pop(address)
                    return code
        if not instance:
            return None
        address, file = self._native_module(self._module_object(self._heap.object_at(instance)))
        if address in self._modules:
            return None
        if len(self._modules) == _MAX_MODULES:
            del self._modules[next(iter(self._modules))]
        module = self._modules[address] = _Module(self._heap, address, file)
        return module.code_at(pc)

    def _module_object(self, instance: HeapObject) -> HeapObject:
        """From V8 12, frames have an object that leads to the instance."""
        layout = self._heap.layout
        for _ in range(2):
            fields = self._fields_of(instance, _INSTANCE_WORDS)
            for field in fields:
                if field.type == layout.wasm_instance_type and instance.type != field.type:
                    instance = field
                    break
                if field.type == layout.wasm_module_type:
                    return field
        raise HeapError

    def _native_module(self, module: HeapObject) -> tuple[int, str]:
        """Its first field is a Foreign, for a record that points at a std::shared_ptr."""
        heap, layout = self._heap, self._heap.layout
        scripts = [each for each in self._fields_of(module, 8) if each.type == layout.script_type]
        file = heap.name_at(scripts[0].word(layout.script_name)) if scripts else ""
        record = module.child(24).word(8)
        return heap.word(heap.word(record + 24)), file

    def _fields_of(self, owner: HeapObject, count: int) -> list[HeapObject]:
        fields = []
        for word in unpack(f"<{count}q", owner.bytes_at(8, 8 * count)):
            with suppress(HeapError):
                fields.append(self._heap.object_at(word))
        return fields
