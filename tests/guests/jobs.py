"""The recordings that guests make. Starting ebpfprof is slow there, so each has many processes.

A job compiles its programs into the folder that becomes the guest's /opt, and returns a shell
command. The command writes NAME.status, NAME.out and NAME.err, beside its profile or capture.
"""

import shlex
import shutil

from guests.cases import BUILDS
from guests.machines import PROGRAMS, cpu_of, triple_of

from support import java, luajit, php
from support.debian import debian
from support.golang import CHAINS, VERSIONS, go_build
from support.tools import compile_program, run

REPLAYED_GUEST = "arm"

_TRACE = "trace --func t_* --args t_leaf=int,str,int,int,int --result int --log trace.log"
_PROBE_FLAGS = {"arm": ["-marm"], "arm64": ["-mbranch-protection=standard"]}


def prepare_job(job, guest, opt):
    match job:
        case "libbpf" | "bcc":
            return _cases(job, guest, opt)
        case "raw":
            return _whole_system(guest, opt)
        case "trace":
            return _probes(job, cpu_of(guest), opt, _TRACE)
        case "32-bit":
            return _probes(job, "arm", opt, _TRACE.replace("trace.log", "32-bit.log"))
        case "heap":
            return _probes(job, cpu_of(guest), opt, "--mode heap --sample-bytes 1")
        case "waits":
            return _waits(guest, opt)
        case "go":
            return _go(guest, opt)
        case "java":
            _prepare_java(guest, opt)
        case "php_and_luajit":
            _prepare_php_and_luajit(guest, opt)
    return f"sh {job}.sh 2>{job}.err"


def _ebpfprof(job, *arguments):
    command = shlex.join(["ebpfprof", *arguments])
    return f"{command} >{job}.out 2>{job}.err; echo $? >{job}.status"


def _outputs(job):
    return ("-o", f"{job}.pb.gz", "--stats", f"{job}.json")


def _compile_cases(builds, opt):
    for build in builds:
        build.compile(opt)
    return "; ".join(f"/opt/{build.name} {shlex.join(build.cases)}" for build in builds)


def _cases(loader, guest, opt):
    script = _compile_cases(BUILDS[guest][loader], opt)
    raw = ["--raw", f"{loader}.capture"] if guest == REPLAYED_GUEST else []
    options = ["-F", "199", "--loader", loader, *raw, *_outputs(loader)]
    return _ebpfprof(loader, *options, "--", "sh", "-c", script)


def _whole_system(guest, opt):
    script = f"{_compile_cases(BUILDS[guest]['raw'], opt)}; sh stock.sh; sh system.sh"
    # Python starts first: under emulation, the profiler would detect a new interpreter too late.
    python = "mkfifo /tmp/busy; python3 busy.py /tmp/busy </dev/null &"
    return f"{python} echo {shlex.quote(script)} | sh capture.sh raw --all"


def _probes(job, cpu, opt, options):
    flags = ["-O2", "-static", "-funwind-tables", "-Wl,--eh-frame-hdr", *_PROBE_FLAGS.get(cpu, [])]
    run(f"{triple_of(cpu)}-gcc", *flags, PROGRAMS / "probes.c", "-o", opt / f"probes-{cpu}")
    arguments = [*options.split(), *_outputs(job), "--no-inline"]
    return _ebpfprof(job, *arguments, "--", f"/opt/probes-{cpu}")


def _waits(guest, opt):
    flags = ("-static", "-fasynchronous-unwind-tables", "-Wl,--build-id,--eh-frame-hdr")
    compile_program("waits.c", opt / "waits", *flags, compiler=f"{triple_of(guest)}-gcc")
    return "sh waits.sh"


def _prepare_java(guest, opt):
    root = debian("bookworm", guest, "openjdk-17-jre-headless")
    unused = shutil.ignore_patterns("docs", "src.zip", "cacerts", "*_nocoops.jsa")
    shutil.copytree(root / f"usr/lib/jvm/java-17-openjdk-{guest}", opt / "jre", ignore=unused)
    (opt / "as-named").write_text("\n".join(java.AS_NAMED))
    (opt / "classes").mkdir()
    java.compile_programs(opt / "classes", f"{triple_of(guest)}-gcc")


def _prepare_php_and_luajit(guest, opt):
    root, compiler = debian("bookworm", guest, "luajit", "php8.2-cli"), f"{triple_of(guest)}-gcc"
    (opt / "lib").mkdir()
    for name in ("xml2", "icuuc", "icudata", "stdc++", "lzma", "pcre2-8", "sodium", "argon2"):
        library = min(root.glob(f"**/{triple_of(guest)}/lib{name}.so.*"))
        shutil.copy(library, opt / "lib")
    shutil.copy(next(root.glob("usr/lib/php/*/opcache.so")), opt / "lib")
    shutil.copy(root / "usr/bin/php8.2", opt / "php")
    for path in (root / "usr/bin/luajit", php.SCRIPT, luajit.SCRIPT):
        shutil.copy(path, opt)
    compile_program("lua/chains.c", opt / "chains.so", "-shared", "-fPIC", compiler=compiler)


def _go(guest, opt):
    """Each process is named after its case. Lazy binding is slow here, and has wrong tables."""
    go_build(VERSIONS[-1], opt / "go", GOARCH=guest, CC=f"{triple_of(guest)}-gcc")
    links = "; ".join(f"ln -s /opt/go /tmp/go-{case}" for case in CHAINS)
    script = "; ".join(f"LD_BIND_NOW=1 /tmp/go-{case} {case} 700" for case in CHAINS)
    recorder = _ebpfprof("go", "-F", "199", "--raw", "go.capture", "--", "sh", "-c", script)
    return f"{links}; {recorder}"
