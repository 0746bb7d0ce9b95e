"""Command-line prefixes that restrict one command, and leave the host as it is."""

import errno
import sys

NOBODY = ("--reuid=65534", "--regid=65534", "--clear-groups")

_X86_64_CALLS = {
    "signalfd4": 289,
    "open_by_handle_at": 304,
    "process_vm_readv": 310,
    "memfd_create": 319,
    "bpf": 321,
    "pidfd_open": 434,
    "openat2": 437,
}
_SECCOMP = """
import ctypes, os, struct, sys
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, {}), (0x06, 0, 0, 0x50000 + {}), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
assert not ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)))
os.execv(sys.argv[1], sys.argv[1:])
"""


def without_call(name, error=errno.EPERM):
    """Blocks a system call, as a container's seccomp profile does."""
    return (sys.executable, "-P", "-c", _SECCOMP.format(_X86_64_CALLS[name], error))


def with_only(*capabilities, user=("--securebits=+noroot",)):
    listed = ",".join(["-all", *(f"+{name}" for name in capabilities)])
    return ("setpriv", *user, f"--inh-caps={listed}", f"--ambient-caps={listed}")


def after_mounting(*mounts):
    """Makes the mounts in a private mount namespace."""
    script = " && ".join([*(f"mount {mount}" for mount in mounts), 'exec "$@"'])
    return ("unshare", "--mount", "sh", "-c", script, "sh")


def with_file_limit(count):
    return ("prlimit", f"--nofile={count}", "setpriv", "--bounding-set=-sys_resource")
