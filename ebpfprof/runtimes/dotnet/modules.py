"""The modules that a process has loaded or generated, each with its metadata and its PDB."""

# Compiled with mypyc.

from contextlib import suppress
from typing import Final

from ebpfprof.binary.elf import BadFileError
from ebpfprof.process.table import put_bounded
from ebpfprof.runtimes.dotnet.assembly import PeImage
from ebpfprof.runtimes.dotnet.layout import Layout
from ebpfprof.runtimes.dotnet.memory import ConstantMemory, CopiedMemory, Memory, check
from ebpfprof.runtimes.dotnet.metadata import METHOD_DEF, MODULE, Metadata
from ebpfprof.runtimes.dotnet.names import Names
from ebpfprof.runtimes.dotnet.pdb import Pdb, ReadFile, find_pdb

_MAX_MODULES: Final = 1024
_MAX_COLLECTIBLE_MODULES: Final = 128
_COLLECTIBLE_CACHE_BYTES: Final = 64 << 10
_MAX_PDB_BYTES: Final = 64 << 20  # of all the modules of a process
_MAX_GENERATED_BYTES: Final = 4 << 20
_MAX_PATH_BYTES: Final = 2048

# .NET 8's Module has neither the image's address nor its path. Its PEImage has both.
_OLD_PE_ASSEMBLY: Final = 272
_OLD_PE_IMAGE: Final = 8
_OLD_BUFFER: Final = 16  # in an SBuffer, such as the path with which a PEImage starts
_OLD_LOADED_LAYOUT: Final = 120
_OLD_BASE: Final = 8
_OLD_GENERATED_METADATA: Final = 1688  # an SBuffer


class Module:
    def __init__(self, metadata: Metadata, image: PeImage | None, base: int) -> None:
        self.names = Names(metadata)
        self.method_count = metadata.count(METHOD_DEF)
        self.image = image  # None if the process has generated the module
        self.base = base
        self.pdb: Pdb | None = None
        # Each build of an assembly has its own id.
        self.id_address = metadata.guid_address(metadata.cell(MODULE, 1, 2))
        self.id = image.memory.take(self.id_address, 16) if image else b""


class Modules:
    """`images` caches the assemblies that stay loaded. Without `read_file`, no PDB is read."""

    def __init__(
        self, memory: Memory, images: Memory, layout: Layout, read_file: ReadFile | None
    ) -> None:
        self._memory = memory
        self._images = images
        self._layout = layout
        self._read_file = read_file
        self._permanent: dict[int, Module] = {}
        self._collectible: dict[int, Module] = {}

    def module_at(self, address: int, method_row: int, is_collectible: bool) -> Module:
        """The module of collectible code may have been replaced since the last call."""
        module = self._permanent.get(address)
        if module and method_row <= module.method_count:  # a generated module grows
            return module
        base = self._base_of(address)
        if not is_collectible:
            module = (
                self._loaded_module(address, base, self._images)
                if base
                else self._generated_module(address)
            )
            put_bounded(self._permanent, address, module, _MAX_MODULES)
            return module
        if not base:
            return self._generated_module(address)
        module = self._collectible.get(address)
        if not (module and module.base == base and module.id == self._id_of(module)):
            cache = ConstantMemory(self._memory.read, _COLLECTIBLE_CACHE_BYTES)
            self._collectible.pop(address, None)
            module = self._loaded_module(address, base, cache)
            put_bounded(self._collectible, address, module, _MAX_COLLECTIBLE_MODULES)
        return module

    def _id_of(self, module: Module) -> bytes:
        return self._memory.read(module.id_address, 16)

    def _loaded_module(self, address: int, base: int, cache: Memory) -> Module:
        image = PeImage(cache, base)
        module = Module(Metadata(cache, image.metadata_address), image, base)
        if self._read_file is not None:
            others = [*self._permanent.values(), *self._collectible.values()]
            room = _MAX_PDB_BYTES - sum([other.pdb.size for other in others if other.pdb])
            with suppress(BadFileError):
                module.pdb = find_pdb(image, self._path_of(address), self._read_file, room)
        return module

    def _generated_module(self, address: int) -> Module:
        """The runtime saves a new copy of such a module's metadata for each type that is added."""
        memory, offset = self._memory, self._layout.module_dynamic_metadata
        slot = address + (offset if offset >= 0 else _OLD_GENERATED_METADATA)
        copy = memory.word(slot)
        size = memory.u32(copy)
        check(size <= _MAX_GENERATED_BYTES, "a generated module")
        data = memory.take(copy + 4 if offset >= 0 else memory.word(copy + _OLD_BUFFER), size)
        check(memory.word(slot) == copy, "a generated module")
        return Module(Metadata(CopiedMemory(data), 0), None, 0)

    def _base_of(self, module: int) -> int:
        memory = self._memory
        if self._layout.module_base >= 0:
            return memory.word(module + self._layout.module_base)
        image = self._old_image_of(module)
        return memory.word(memory.word(image + _OLD_LOADED_LAYOUT) + _OLD_BASE) if image else 0

    def _old_image_of(self, module: int) -> int:
        return self._memory.word(self._memory.word(module + _OLD_PE_ASSEMBLY) + _OLD_PE_IMAGE)

    def _path_of(self, module: int) -> str:
        """Empty for an assembly that was loaded from bytes."""
        memory, offset = self._memory, self._layout.module_path
        slot = module + offset if offset >= 0 else self._old_image_of(module) + _OLD_BUFFER
        text = memory.word(slot)
        data = memory.up_to(text, _MAX_PATH_BYTES) if text else b""
        return data.decode("utf-16-le", "replace").partition("\0")[0]
