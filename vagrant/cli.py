"""The arguments of vagrant/run, and the one place where errors become messages."""

import argparse
import os
import signal
import sys
from pathlib import Path
from subprocess import CalledProcessError
from typing import NoReturn

from vagrant.boot import run_in_guest
from vagrant.host import GuestError
from vagrant.settings import read_guests
from vagrant.system import root_folder

OUR_FAILURE = 125  # as in env and timeout; every other status is the command's


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GuestError(message)


def main(arguments: list[str]) -> int:
    # Exiting by an exception removes the temporary folders.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        return _run(arguments)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # a normal exit would flush, and fail again
    except (GuestError, OSError, CalledProcessError) as error:
        print(f"vagrant/run: {error}", file=sys.stderr)
        return OUR_FAILURE


def _run(arguments: list[str]) -> int:
    guests = read_guests()
    names = ", ".join(guests)
    parser = Parser(
        usage="vagrant/run GUEST [--share DIR] [--timeout SECONDS] -- COMMAND [ARG...]\n"
        "       vagrant/run GUEST --print-root",
        description="Runs a command in a QEMU guest that has this checkout's ebpfprof.",
    )
    parser.add_argument("guest", metavar="GUEST", help=names)
    parser.add_argument("--share", metavar="DIR", help="writable in the guest, at the same path")
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=600, help="default: %(default)s"
    )
    parser.add_argument(
        "--print-root", action="store_true", help="print the host's folder of the guest's files"
    )
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, command = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    if options.guest not in guests:
        parser.error(f"unknown guest {options.guest}; choose from {names}")
    if options.print_root:
        print(root_folder(guests[options.guest]))
        return 0
    if not command:
        parser.error("give a command after --")
    share = None if options.share is None else Path(os.path.abspath(options.share))
    if share and not share.is_dir():
        parser.error(f"cannot share {share}: not a folder")
    return run_in_guest(guests[options.guest], command, share, options.timeout)
