"""Turns a symbol into a name. For C++ and Rust, it runs LLVM's demangler and shortens the output.

A crafted symbol can make that use any amount of time or memory. Such symbols are demangled in a
child process with limits on both.
"""

import faulthandler
import marshal
import os
import re
import resource
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

from ebpfprof.syscalls import libc

_MAX_SECONDS_EACH = 0.5
MAX_SECONDS = 10.0
MAX_TOTAL_LENGTH = 64 << 20
_MAX_EXTRA_MEMORY = 64 << 20

_PR_SET_DUMPABLE = 4

_llvm_demangle: Callable[[str], str | None] | None
try:
    from pycxxfilt import demangle as _llvm_demangle
except ImportError:  # not built for every CPU; names then stay mangled
    _llvm_demangle = None

# The demangler recurses, and each back reference can double its output.
_MAX_NAME_LENGTH = 16384
_MAX_HARMLESS_LENGTH = 512
_MAX_HARMLESS_REFERENCES = 8
_CXX_REFERENCE = re.compile(r"[ST][0-9A-Z]*_")
_RUST_REFERENCE = re.compile(r"B[0-9a-zA-Z]*?_")
_PACK_EXPANSION = re.compile(r"Dp|sp|sZ|f[lrLR]")

_LEGACY_RUST = re.compile(r"_ZN(\d.*)17h[0-9a-f]{16}E(\..*)?")
_RUST_PART = re.compile(r"[1-9]\d{0,3}")
_RUST_ESCAPE = re.compile(r"\$(u[0-7][0-9a-f]|[A-Z]{1,2})\$|\.\.")
_RUST_ESCAPES = dict(zip(["SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"], "@*&<>(),", strict=True))

_OCAML_ESCAPE = r"\$\$?([2-7][0-9a-f])"
_OCAML_STAMP = r"(?<!\.fun)_\d+(_code)?$"  # only an anonymous function needs its number

# Parts of a name whose brackets and spaces must not count as nesting.
_OPAQUE = re.compile(r"\boperator(<=>|<<=?|>>=?|->\*?|[<>]=?|\(\)| )|->| [<>]{1,2}=? ")
_BRACKET_OR_SPACE = re.compile(r"[<>(){}\[\] ]")
_PARENTHESIS = re.compile(r"[()]")
_SPECIAL_NAME = re.compile(r"[-a-zA-Z ]*(thunk to|clone for|routine for|function for) ")


def demangled(
    symbols: list[str], wants_parameters: bool = False
) -> Generator[tuple[str, str], None, None]:
    """Yields each symbol with its name or parameters. Risky symbols come last, or not at all."""
    decode, risky = _parameters if wants_parameters else _demangle, []
    for symbol in symbols:
        if _is_risky(symbol):
            risky.append(symbol)
        else:
            yield symbol, decode(symbol)
    yield from map_in_child(decode, risky)


def _is_risky(symbol: str) -> bool:
    if _llvm_demangle is None or not symbol.startswith(("_Z", "_R")) or _legacy_rust(symbol):
        return False
    if len(symbol) > _MAX_HARMLESS_LENGTH:
        return True
    if symbol.find("_", 1) < 0:  # every reference ends with one
        return False
    reference = _RUST_REFERENCE if symbol.startswith("_R") else _CXX_REFERENCE
    references = len(reference.findall(symbol))
    return references > _MAX_HARMLESS_REFERENCES or (
        references > 0 and len(_PACK_EXPANSION.findall(symbol)) > 1
    )


def _legacy_rust(symbol: str) -> re.Match[str] | None:
    return _LEGACY_RUST.fullmatch(symbol) if "17h" in symbol else None


def _demangle(symbol: str) -> str:
    if symbol.startswith("_D"):
        from ebpfprof.symbolize.d_mangling import demangle_d  # noqa: PLC0415 - rarely needed

        name = demangle_d(symbol)
        return name if len(name) <= _MAX_NAME_LENGTH else symbol
    if symbol.startswith("caml"):
        return _ocaml_path(symbol)
    if legacy := _legacy_rust(symbol):
        return _rust_path(legacy[1]) or symbol
    # Compilers name the pieces and variants of a function .cold, .isra.0 and so on.
    mangled, dot, variant = symbol.partition(".")
    if not (name := _signature(mangled)):
        return symbol
    return name if symbol.startswith("_R") else _plain_name(name) + dot + variant


def _parameters(symbol: str) -> str:
    signature = "" if _legacy_rust(symbol) else _signature(symbol.partition(".")[0])
    return signature[len(_without_parameters(signature)) :]


def _signature(mangled: str) -> str:
    """Empty if the symbol cannot be demangled."""
    try:
        name = _llvm_demangle(mangled) if _llvm_demangle else None
    except ValueError:
        return ""
    return name if name and len(name) <= _MAX_NAME_LENGTH else ""


def _plain_name(signature: str) -> str:
    may_be_special = " for " in signature or " to " in signature
    special = _SPECIAL_NAME.match(signature) if may_be_special else None
    prefix = special[0] if special else ""
    name = _without_parameters(signature[len(prefix) :])
    # Only templates have their return type spelled out.
    return prefix + (_without_return_type(name) if name.endswith(">") else name)


def _without_parameters(signature: str) -> str:
    if "::" in signature.rpartition(")")[2]:  # a variable inside a function
        return signature
    name, _, rest = signature.partition("(")
    if rest.count(")") == 1 and "(" not in rest:
        return name
    depth = 0
    for parenthesis in reversed(list(_PARENTHESIS.finditer(signature))):
        depth += 1 if parenthesis[0] == ")" else -1
        if depth == 0:
            return signature[: parenthesis.start()]
    return signature


def _without_return_type(name: str) -> str:
    masked = _OPAQUE.sub(lambda part: "_" * len(part[0]), name)
    depth = 0
    for mark in reversed(list(_BRACKET_OR_SPACE.finditer(masked))):
        if mark[0] != " ":
            depth += 1 if mark[0] in ">)}]" else -1
        elif depth == 0 and not masked.startswith(" const::", mark.start()):
            return name[mark.end() :]
    return name


def _ocaml_path(symbol: str) -> str:
    """The separator after a module is "__", "." or "$", depending on OCaml's version."""
    parts = re.split(_OCAML_ESCAPE, symbol.removeprefix("caml"))
    parts[::2] = [re.sub(r"__|\$", ".", part) for part in parts[::2]]
    parts[1::2] = [chr(int(code, 16)) for code in parts[1::2]]
    path = "".join(parts)
    return re.sub(_OCAML_STAMP, "", path) if "." in path else symbol


def _rust_path(encoded: str) -> str | None:
    parts = []
    position = 0
    while length := _RUST_PART.match(encoded, position):
        position = length.end() + int(length[0])
        part = encoded[length.end() : position]
        parts.append(_RUST_ESCAPE.sub(_unescape, part[1:] if part.startswith("_$") else part))
    return "::".join(parts) if position == len(encoded) else None


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    if code is None:
        return "::"
    return chr(int(code[1:], 16)) if code.startswith("u") else _RUST_ESCAPES.get(code, escape[0])


def map_in_child(function: Callable[[str], str], inputs: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each input with its result, until one exceeds a limit."""
    if not inputs:
        return
    # A file, unlike a pipe, does not wake this process for each answer.
    with suppress(OSError, EOFError, ValueError), open(os.memfd_create("names"), "rb") as answers:
        child = os.fork()
        if child == 0:
            _run_child(function, inputs, answers.fileno())
        with suppress(ChildProcessError):  # if SIGCHLD is ignored
            os.waitpid(child, 0)
        answers.seek(0)
        for text in inputs:
            yield text, marshal.load(answers)


def _run_child(function: Callable[[str], str], inputs: list[str], answers: int) -> None:
    try:
        _set_limits()
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        bytes_left = MAX_TOTAL_LENGTH
        for text in inputs:
            signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_SECONDS_EACH)
            bytes_left -= os.write(answers, marshal.dumps(function(text)))
            if bytes_left < 0:
                break
    finally:
        os._exit(0)


def _set_limits() -> None:
    """The child must die silently and dump no core: its memory has other programs' stacks."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for timer in (signal.SIGPROF, signal.SIGVTALRM):
        signal.signal(timer, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGPROF, signal.SIGVTALRM))
    libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    with open("/proc/self/statm", "rb") as sizes:
        limit = int(sizes.read().split()[0]) * resource.getpagesize() + _MAX_EXTRA_MEMORY
    with suppress(ValueError):  # the existing limit is lower
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
