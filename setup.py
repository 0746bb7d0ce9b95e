"""Adds the steps in build_support/ to setuptools' build. pyproject.toml has the rest."""

import sys
from pathlib import Path

from setuptools import Command, setup
from setuptools.command.build import build

sys.path.insert(0, str(Path(__file__).parent))

from build_support.extensions import BuildExtensions, compiled_modules
from build_support.generated import generate


class BuildGeneratedFiles(Command):
    def initialize_options(self) -> None:
        self.build_lib = ""
        self.editable_mode = False

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build_py").build_lib

    def run(self) -> None:
        generate(Path("." if self.editable_mode else self.build_lib, "ebpfprof"))


class Build(build):
    sub_commands = (*build.sub_commands, ("build_generated_files", None))


setup(
    cmdclass={
        "build": Build,
        "build_ext": BuildExtensions,
        "build_generated_files": BuildGeneratedFiles,
    },
    ext_modules=compiled_modules(),
)
