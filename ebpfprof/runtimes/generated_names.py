"""Makes the names of generated code the same from run to run.

Runtimes make such names unique by a counter, an address or a random word. With those left in,
profiles of one program could not be merged or compared, and would reveal its addresses.
"""

import re
from functools import lru_cache
from typing import Final

_Rules = tuple[tuple[str, str], ...]  # patterns and replacements, compiled on first use

_JAVA: Final[_Rules] = (
    (r"[+/.]0x[0-9a-f]{8,}\b", ""),  # a hidden class
    (r"(\$\$Lambda)\$\d+(?:/\d+)?", r"\1"),
    (r"\b(jdk[./]proxy)\d+\b", r"\1"),
    (r"((?:^L?|[./])\$Proxy)\d+\b", r"\1"),
    (r"(reflect[./]Generated[A-Za-z]+Accessor)\d+\b", r"\1"),
    (r"(LambdaForm\$[A-Za-z]+)\d+\b", r"\1"),  # when the JDK is configured to dump them
    # Libraries that generate subclasses: cglib (in Spring and Guice), Byte Buddy, Javassist.
    (r"(\$\$(?:(?:Enhancer|FastClass|KeyFactory)By[A-Za-z]+|SpringCGLIB))\$\$[0-9a-f]+", r"\1"),
    (r"(\$(?:ByteBuddy|HibernateProxy|MockitoMock|auxiliary))\$[0-9A-Za-z]{6,}", r"\1"),
    (r"(_\$\$_jvst)[0-9a-f]+_[0-9a-f]+", r"\1"),
)
_OTHERS: Final[_Rules] = (
    (r"[ @_+/-]?0x[0-9a-fA-F]{10,}\b", ""),  # shorter numbers are constants or guest addresses
    (r"\A(lambda_method)\d+\b", r"\1"),  # .NET's compiled expressions
    (r"\A(Regex)\d+(?=_[A-Z])", r"\1"),  # .NET's compiled patterns
    (r"\A(generatedProxy)_\d+(?=\.)", r"\1"),  # .NET's DispatchProxy
    (r"\A(TRACE)[_-]\d+(?=::|\$)", r"\1"),  # LuaJIT and PHP
    (r"\A((?:julia|japi[13]|jfptr)_.+)_\d+\Z", r"\1"),
)
_ANY: Final = _JAVA + _OTHERS
_MAY_BE_GENERATED: Final = re.compile(r"\d|\$(\$|ByteBuddy|Hibernate|Mockito|auxiliary)")


@lru_cache(maxsize=2048)
def stable_class_name(name: str) -> str:
    """For the name of a Java class, or of its source file."""
    return _apply(_JAVA, name)


def stable_name(name: str) -> str:
    """For a function in a perf map or a jitdump, which any runtime may have written."""
    return _apply(_ANY, name) or "[unknown]"


def _apply(rules: _Rules, name: str) -> str:
    if _MAY_BE_GENERATED.search(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
    return name
