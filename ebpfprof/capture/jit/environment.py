"""Makes a launched Node or .NET name its code, and leaves any other command as it is."""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from enum import IntFlag

from ebpfprof import fs
from ebpfprof.binary.dynamic import dynamic_strings
from ebpfprof.binary.elf import BadFileError, Elf


class Jit(IntFlag):
    NODE = 1
    DOTNET = 2


_NODE_WORDS = re.compile(r"node(js)?(-?\d+)?|p?np[mx]|yarn(pkg)?|corepack|ts-node|tsx")
_USER_CHANGERS = {"sudo", "doas", "su", "runuser", "setpriv", "gosu", "su-exec", "chpst"}
_BETWEEN_WORDS = re.compile(r"""[\s;&|()`'"]+""")
_HEAD_BYTES = 256  # as much of a #! line as the kernel reads
_APPHOST_BYTES = 256 << 10
_APPHOST_MARK = b"hostfxr_main_startupinfo"  # what it asks of the runtime's loader
_BUILT_IN = {Jit.NODE: b"node_module_register\0", Jit.DOTNET: b"DotNetRuntimeInfo\0"}  # exports
_MAX_PROGRAMS = 16

_NODE_MAP = b"--perf-basic-prof"
_NODE_FRAMES = b"--interpreted-frames-native-stack"  # or all interpreted code has one name
_DOTNET_VARIABLES = {
    b"PerfMapEnabled": b"1",
    b"PerfMapStubGranularity": b"2",  # by default, .NET 10 gives up its jitdump at once
}


def jits_in(arguments: Sequence[str], choice: str) -> Jit:
    """Those that the command seems to start. Its first word is the program's path."""
    if choice != "auto":
        return Jit.NODE | Jit.DOTNET if choice == "on" else Jit(0)
    words = [word for argument in arguments[1:] for word in _BETWEEN_WORDS.split(argument)]
    found = _by_names(words)
    for path in [arguments[0], *filter(_is_program, words)][:_MAX_PROGRAMS]:
        found |= _by_names([path, os.path.realpath(path)]) | _by_content(path)
    return found if _node_could_write([arguments[0], *words]) else found & ~Jit.NODE


def not_asked_by_user(
    jits: Jit, arguments: Sequence[str], environment: Mapping[bytes, bytes]
) -> Jit:
    """Those whose files would not be written but for us."""
    words = b" ".join([*map(os.fsencode, arguments), environment.get(b"NODE_OPTIONS", b"")])
    if _NODE_MAP[2:] in words.replace(b"_", b"-"):
        jits &= ~Jit.NODE
    if _dotnet_setting(environment, b"PerfMapEnabled") is not None or b"_PerfMapEnabled=" in words:
        jits &= ~Jit.DOTNET
    return jits


def with_maps(jits: Jit, environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Whatever the user has said, for or against, stands."""
    result = dict(environment)
    if Jit.NODE in jits:
        theirs = environment.get(b"NODE_OPTIONS", b"")
        said = theirs.replace(b"_", b"-")
        ours = [option for option in (_NODE_MAP, _NODE_FRAMES) if option[2:] not in said]
        if ours and b"--no-" + _NODE_MAP[2:] not in said:
            result[b"NODE_OPTIONS"] = b" ".join(filter(None, [theirs, *ours]))
    if Jit.DOTNET in jits and _dotnet_setting(environment, b"PerfMapEnabled") != b"0":
        for name, value in _DOTNET_VARIABLES.items():
            if _dotnet_setting(environment, name) is None:
                result[b"DOTNET_" + name] = value
    return result


def _node_could_write(words: Sequence[str]) -> bool:
    """V8 aborts if it cannot create its map. If not its log, it prints that on standard output."""
    changes_user = not _USER_CHANGERS.isdisjoint(map(os.path.basename, words))
    return all(
        os.access(folder, os.W_OK) and (not changes_user or os.stat(folder).st_mode & stat.S_IWOTH)
        for folder in ("/tmp", ".")
    )


def _dotnet_setting(environment: Mapping[bytes, bytes], name: bytes) -> bytes | None:
    return environment.get(b"DOTNET_" + name, environment.get(b"COMPlus_" + name))


def _by_names(words: Sequence[str]) -> Jit:
    found = Jit(0)
    for word in words:
        name = os.path.basename(word)
        if _NODE_WORDS.fullmatch(name):
            found |= Jit.NODE
        elif name == "dotnet":
            found |= Jit.DOTNET
    return found


def _is_program(word: str) -> bool:
    return "/" in word and os.access(word, os.X_OK)


def _by_content(path: str) -> Jit:
    if os.path.exists(f"{os.path.realpath(path)}.runtimeconfig.json"):
        return Jit.DOTNET
    if (fd := fs.open_regular(path)) is None:
        return Jit(0)
    try:
        head = os.read(fd, _APPHOST_BYTES)
        if head.startswith(b"#!"):
            return _by_names(os.fsdecode(head[2:_HEAD_BYTES].partition(b"\n")[0]).split())
        names = dynamic_strings(Elf(fd))
    except (OSError, BadFileError):
        return Jit(0)
    finally:
        fs.close(fd)
    if _APPHOST_MARK in head:
        return Jit.DOTNET
    return next((jit for jit, name in _BUILT_IN.items() if name in names), Jit(0))
