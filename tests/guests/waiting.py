"""The recording of wall time that each guest makes."""

from guests.machines import settings_of

from support.tools import compile_program

COMMAND = "sh waits.sh"


def compile_for(guest, folder):
    flags = ("-static", "-fasynchronous-unwind-tables", "-Wl,--build-id,--eh-frame-hdr")
    compiler = f"{settings_of(guest)['triple']}-gcc"
    compile_program("waits.c", folder / "waits", *flags, compiler=compiler)
