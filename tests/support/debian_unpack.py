"""debian_unpack.py SUITE ARCH PACKAGE...: unpacks packages with their dependencies, once.

Prints the folder. This is a separate process because tests do not import `vagrant`.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from build_support.cache import cached_folder
from vagrant.debian import open_archive


def unpack(suite, arch, *packages):
    def build(root):
        with open_archive(suite, arch) as archive:
            archive.unpack_with_dependencies(list(packages), root)
        for link in filter(Path.is_symlink, list(root.rglob("*"))):
            if (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to("../" * len(link.parent.relative_to(root).parts) + str(target)[1:])

    return cached_folder(f"runtimes/{packages[0]}-{suite}-{arch}", packages, build)


if __name__ == "__main__":
    print(unpack(*sys.argv[1:]))
