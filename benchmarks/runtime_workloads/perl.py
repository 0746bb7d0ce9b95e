"""Pod::Text formats the manuals of Perl's own modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workloads import running

SCRIPT = """
use Config; use Pod::Text;
while (1) { Pod::Text->new->parse_from_file($_, "/dev/null") for glob "$Config{privlib}/*/*.pm" }
"""


@contextmanager
def pod_text(folder: Path) -> Iterator[int]:
    with running("perl", "-e", SCRIPT) as process:
        yield process.pid
