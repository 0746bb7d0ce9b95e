"""What pyproject.toml requires, and an environment with the build tools that is kept.

python3 -m build_support.requirements tools       prints that environment's Python
python3 -m build_support.requirements [EXTRA...]  prints the dependencies, or those of the extras
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from build_support.cache import cached_folder

CHECKOUT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile")


def dependencies(*extras: str) -> list[str]:
    project = PYPROJECT["project"]
    if not extras:
        return list(project["dependencies"])
    return [line for extra in extras for line in project["optional-dependencies"][extra]]


def tools_python() -> Path:
    """pip would install the build tools again for each build."""
    requirements = PYPROJECT["build-system"]["requires"]

    def build(folder: Path) -> None:
        options = {"stdin": subprocess.DEVNULL, "stdout": sys.stderr}
        subprocess.check_call([sys.executable, "-m", "venv", folder], **options)
        subprocess.check_call([folder / "bin/python", *PIP_INSTALL, *requirements], **options)

    inputs = (os.path.realpath(sys.executable), requirements)
    return cached_folder("build/tools", inputs, build) / "bin/python"


if __name__ == "__main__":
    try:
        print(
            tools_python() if sys.argv[1:] == ["tools"] else "\n".join(dependencies(*sys.argv[1:]))
        )
    except subprocess.CalledProcessError:
        sys.exit("cannot install the build tools")
