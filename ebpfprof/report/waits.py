"""Where threads wait. The leaf frame does not show that, since it is always the scheduler."""

import os
import re
from collections import Counter
from typing import NamedTuple

from ebpfprof.profile.model import KERNEL_PATH, Location, Profile
from ebpfprof.report.summary import FunctionKey, function_key, innermost_key

_C_LIBRARY = re.compile(r"(libc|libpthread|librt|ld-musl-\w+)[.-]|\[vdso\]")


class Wait(NamedTuple):
    state: str
    place: FunctionKey  # the innermost function outside the kernel and the C library
    call: str  # the function of that library which it called, if any


def wait_weights(profile: Profile) -> Counter[Wait]:
    weights: Counter[Wait] = Counter()
    for sample in profile.samples:
        state = str(dict(sample.labels)["state"])
        weights[Wait(state, *_where(sample.stack))] += sample.values[profile.default_type]
    return weights


def _where(stack: list[Location]) -> tuple[FunctionKey, str]:
    code = [location for location in stack if location.mapping] or stack
    user = [location for location in code if function_key(location).file != KERNEL_PATH]
    if not user:
        callers = (location for location in code if "schedule" not in location.function.name)
        return innermost_key(next(callers, code[0])), ""
    call = ""
    for location in user:
        if not _C_LIBRARY.match(os.path.basename(function_key(location).file)):
            return innermost_key(location), call
        call = location.function.name
    return innermost_key(user[0]), ""
