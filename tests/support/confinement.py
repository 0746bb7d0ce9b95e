"""Prefixes for a command line that take something away from it alone."""

NOBODY = ("--reuid=65534", "--regid=65534", "--clear-groups")


def with_only(*capabilities, user=("--securebits=+noroot",)):
    listed = ",".join(["-all", *(f"+{name}" for name in capabilities)])
    return ("setpriv", *user, f"--inh-caps={listed}", f"--ambient-caps={listed}")


def after_mounting(*mounts):
    """In a mount namespace that the profiler has to itself."""
    script = " && ".join([*(f"mount {mount}" for mount in mounts), 'exec "$@"'])
    return ("unshare", "--mount", "sh", "-c", script, "sh")


def with_file_limit(count):
    return ("prlimit", f"--nofile={count}", "setpriv", "--bounding-set=-sys_resource")
