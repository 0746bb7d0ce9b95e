"""From a method's descriptor, `(I[Ljava/lang/String;)V`, to `(int, java.lang.String[])`."""

import re

_PARAMETER = re.compile(r"(\[{0,255})(?:([BCDFIJSZ])|L([^;]+);)")
_PRIMITIVES = {
    "B": "byte",
    "C": "char",
    "D": "double",
    "F": "float",
    "I": "int",
    "J": "long",
    "S": "short",
    "Z": "boolean",
}


def parameter_list(descriptor: str) -> str:
    """Empty if it is no descriptor."""
    parameters, is_closed, _ = descriptor.partition(")")
    if not is_closed or not parameters.startswith("("):
        return ""
    types = [
        (_PRIMITIVES.get(primitive) or name.replace("/", ".")) + "[]" * len(dimensions)
        for dimensions, primitive, name in _PARAMETER.findall(parameters)
    ]
    return f"({', '.join(types)})"
