import shutil

import pytest

from support.tools import REPOSITORY, run


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, without the tests and without anything that was built in it."""
    folder = tmp_path / "checkout"
    listing = ("ls-files", "--cached", "--others", "--exclude-standard", ":!tests")
    for name in run("git", "-c", "safe.directory=*", *listing, cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    return folder
