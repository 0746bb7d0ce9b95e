""".NET SDKs from conda-forge, and the programs that are built with them."""

import json
from pathlib import Path

from support.runtimes import conda
from support.tools import PROGRAMS, run

SOURCES = PROGRAMS / "dotnet"
WITH_MAPS = ("env", "DOTNET_PerfMapEnabled=1", "DOTNET_PerfMapStubGranularity=2")


class Dotnet:
    """A .NET SDK. Its compiler is run directly: `dotnet build` takes ten times as long."""

    def __init__(self, version):
        self.version = version
        self.home = conda(f"dotnet-sdk={version}") / "lib" / "dotnet"
        self.program = self.home / "dotnet"
        [self.runtime] = self.home.glob("shared/Microsoft.NETCore.App/*")

    def compiler(self, output, *arguments, packs="NETCore"):
        [csc] = self.home.glob("sdk/*/Roslyn/bincore/csc.dll")
        libraries = self.home.glob(f"packs/Microsoft.{packs}.App.Ref/*/ref/*/*.dll")
        flags = ["-nologo", "-optimize", "-unsafe", *(f"-r:{path}" for path in libraries)]
        return [self.program, csc, *flags, f"-out:{output}", *arguments]

    def configure(self, assembly, framework="NETCore"):
        options = {
            "framework": {"name": f"Microsoft.{framework}.App", "version": f"{self.version}.0.0"},
            "configProperties": {"System.Globalization.Invariant": True},
        }
        text = json.dumps({"runtimeOptions": options})
        assembly.with_suffix(".runtimeconfig.json").write_text(text)

    def service(self, folder):
        """Builds the HTTP service, and returns its command. The SDK lacks ASP.NET's runtime."""
        assembly = Path(folder, "Service.dll")
        source = SOURCES / "service" / "Service.cs"
        run(*self.compiler(assembly, "-debug:portable", source, packs="*"))
        self.configure(assembly, "AspNetCore")
        return conda(f"dotnet-aspnetcore={self.version}") / "lib" / "dotnet" / "dotnet", assembly
