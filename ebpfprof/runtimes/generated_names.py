"""Makes the names of generated code the same from run to run.

Runtimes make such names unique by a counter, an address or a random word. With those left in,
profiles of one program could not be merged or compared, and would reveal its addresses.
"""

# Compiled with mypyc.

import re
from typing import Final

# Text that every match contains, a pattern and its replacement. Few names need any pattern.
_Rules = list[tuple[str, str, str]]

_JAVA: Final[_Rules] = [
    ("0x", r"[+/.]0x[0-9a-f]{8,}\b", ""),  # a hidden class
    ("$$Lambda$", r"(\$\$Lambda)\$\d+(?:/\d+)?", r"\1"),
    ("proxy", r"\b(jdk[./]proxy)\d+\b", r"\1"),
    ("$Proxy", r"((?:^L?|[./])\$Proxy)\d+\b", r"\1"),
    ("Generated", r"(reflect[./]Generated[A-Za-z]+Accessor)\d+\b", r"\1"),
    ("LambdaForm$", r"(LambdaForm\$[A-Za-z]+)\d+\b", r"\1"),  # if the JDK is set to dump them
    # Libraries that generate subclasses: cglib (in Spring and Guice), Javassist, Byte Buddy.
    *[
        (f"$${word}By", rf"(\$\${word}By[A-Za-z]+)\$\$[0-9a-f]+", r"\1")
        for word in ("Enhancer", "FastClass", "KeyFactory")
    ],
    ("$$SpringCGLIB", r"(\$\$SpringCGLIB)\$\$[0-9a-f]+", r"\1"),
    ("_jvst", r"(_\$\$_jvst)[0-9a-f]+_[0-9a-f]+", r"\1"),
    *[
        (f"${word}$", rf"(\${word})\$[0-9A-Za-z]{{6,}}", r"\1")
        for word in ("ByteBuddy", "HibernateProxy", "MockitoMock", "auxiliary")
    ],
]
_OTHERS: Final[_Rules] = [
    ("0x", r"[ @_+/-]?0x[0-9a-fA-F]{10,}\b", ""),  # shorter ones are constants or guest addresses
    ("lambda_method", r"\A(lambda_method)\d+\b", r"\1"),  # .NET's compiled expressions
    ("Regex", r"\A(Regex)\d+(?=_[A-Z])", r"\1"),  # .NET's compiled patterns
    ("generatedProxy", r"\A(generatedProxy)_\d+(?=\.)", r"\1"),  # .NET's DispatchProxy
    ("TRACE", r"\A(TRACE)[_-]\d+(?=::|\$)", r"\1"),  # LuaJIT and PHP
    *[(word, rf"\A({word}.+)_\d+\Z", r"\1") for word in ("julia_", "japi1_", "japi3_", "jfptr_")],
]
_ANY: Final = _JAVA + _OTHERS


def stable_class_name(name: str) -> str:
    """For the name of a Java class, or of its source file."""
    return _apply(_JAVA, name)


def stable_name(name: str) -> str:
    """For a function in a perf map or a jitdump, which any runtime may have written."""
    return _apply(_ANY, name) or "[unknown]"


def _apply(rules: _Rules, name: str) -> str:
    for text, pattern, replacement in rules:
        if text in name:
            name = re.sub(pattern, replacement, name)
    return name
