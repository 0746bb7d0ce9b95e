"""The environment that makes a launched .NET or Node write its perf map.

Node needs --jit-maps on: V8 aborts if it cannot create its map, and prints its log on standard
output if it cannot create the log file. .NET just runs without its files.
"""

import os
import re
import resource
from collections.abc import Mapping, Sequence
from enum import IntFlag

from ebpfprof import fs
from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.binary.elf import BadFileError, Elf


class Jit(IntFlag):
    NODE = 1
    DOTNET = 2


_WORD_SEPARATORS = re.compile(r"""[\s;&|()`'"]+""")
_HEAD_BYTES = 256  # as much of a #! line as the kernel reads
_APPHOST_BYTES = 256 << 10
_APPHOST_MARK = b"hostfxr_main_startupinfo"  # the function that an apphost looks up
_RUNTIME_EXPORT = b"DotNetRuntimeInfo\0"  # of a program with the runtime built in
_MAX_PROGRAMS = 16

_NODE_MAP = b"--perf-basic-prof"
_NODE_FRAMES = b"--interpreted-frames-native-stack"  # otherwise all interpreted code has one name
_DOTNET_VARIABLES = {
    b"PerfMapEnabled": b"1",
    b"PerfMapStubGranularity": b"2",  # by default, .NET 10 stops writing its jitdump at once
}


def jits_in(arguments: Sequence[str], choice: str) -> Jit:
    """The compilers to enable for a command, whose first word is the program's path."""
    if choice != "auto":
        return Jit.NODE | Jit.DOTNET if choice == "on" else Jit(0)
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        return Jit(0)  # a map that outgrew the limit would kill it with SIGXFSZ
    words = [word for argument in arguments[1:] for word in _WORD_SEPARATORS.split(argument)]
    programs = [arguments[0], *filter(_is_program, words)][:_MAX_PROGRAMS]
    names = [*words, *programs, *map(os.path.realpath, programs)]
    return Jit.DOTNET if _names_dotnet(names) or any(map(_is_dotnet, programs)) else Jit(0)


def not_asked_by_user(
    jits: Jit, arguments: Sequence[str], environment: Mapping[bytes, bytes]
) -> Jit:
    """The compilers whose files the user has not asked for."""
    words = b" ".join([*map(os.fsencode, arguments), environment.get(b"NODE_OPTIONS", b"")])
    if _NODE_MAP[2:] in words.replace(b"_", b"-"):
        jits &= ~Jit.NODE
    if _dotnet_setting(environment, b"PerfMapEnabled") is not None or b"_PerfMapEnabled=" in words:
        jits &= ~Jit.DOTNET
    return jits


def map_variables(jits: Jit, environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """The variables to set. The user's own settings are never overridden."""
    result = {}
    if Jit.NODE in jits:
        theirs = environment.get(b"NODE_OPTIONS", b"")
        normalized = theirs.replace(b"_", b"-")
        ours = [option for option in (_NODE_MAP, _NODE_FRAMES) if option[2:] not in normalized]
        if ours and b"--no-" + _NODE_MAP[2:] not in normalized:
            result[b"NODE_OPTIONS"] = b" ".join(filter(None, [theirs, *ours]))
    if Jit.DOTNET in jits and _dotnet_setting(environment, b"PerfMapEnabled") != b"0":
        for name, value in _DOTNET_VARIABLES.items():
            if _dotnet_setting(environment, name) is None:
                result[b"DOTNET_" + name] = value
    return result


def _dotnet_setting(environment: Mapping[bytes, bytes], name: bytes) -> bytes | None:
    return environment.get(b"DOTNET_" + name, environment.get(b"COMPlus_" + name))


def _names_dotnet(words: Sequence[str]) -> bool:
    return "dotnet" in map(os.path.basename, words)


def _is_program(word: str) -> bool:
    return "/" in word and os.access(word, os.X_OK)


def _is_dotnet(path: str) -> bool:
    if os.path.exists(f"{os.path.realpath(path)}.runtimeconfig.json"):
        return True
    if (fd := fs.open_regular(path)) is None:
        return False
    try:
        head = os.read(fd, _APPHOST_BYTES)
        if head.startswith(b"#!"):
            return _names_dotnet(os.fsdecode(head[2:_HEAD_BYTES].partition(b"\n")[0]).split())
        names = dynamic_strings(Elf(fd))
    except (OSError, BadFileError):
        return False
    finally:
        fs.close(fd)
    return _APPHOST_MARK in head or _RUNTIME_EXPORT in names
