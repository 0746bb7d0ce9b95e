# Shared by the scripts in this folder. They run at the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

OLDEST_RELEASES="Debian 12 and Ubuntu 24.04"
RUN_PACKAGES=(libbpf1 python3-venv)
COMPILER_PACKAGES=(gcc libc6-dev make python3-dev)
SOURCES=(arch bpf build_support ebpfprof LICENSE MANIFEST.in README.md pyproject.toml setup.py)

fail() {
    echo "$0: $*" >&2
    exit 1
}

need_root() {
    [ "$(id -u)" = 0 ] || fail "this needs root: run it with sudo"
}

check_python() {
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "python3 must be 3.11 or later, as it is from $OLDEST_RELEASES on"
}

check_kernel() {
    printf '%s\n' 5.10 "$(uname -r)" | sort -CV ||
        fail "Linux $(uname -r) is too old: recording needs 5.10 or later"
}

# show_progress TITLE LOG: prints the time and the log's last "progress:" line, until it is killed.
show_progress() {
    local start=$SECONDS period=10 format='%s\n' detail
    [ ! -t 2 ] || period=1 format='\r%s\033[K'
    while sleep $period >/dev/null 2>&1 && kill -0 $$ 2>/dev/null; do
        detail=$(sed -n 's/^progress://p' "$2" | tail -n 1)
        printf "$format" "$1...$detail ($((SECONDS - start)) s)" >&2
    done
}

# step TITLE COMMAND...: shows progress and the time taken, and the output only after a failure.
step() {
    local title=$1 start=$SECONDS log ticker status=0
    shift
    log=$(mktemp)
    if [ -t 2 ]; then printf '%s...' "$title"; else echo "$title..."; fi >&2
    show_progress "$title" "$log" &
    ticker=$!
    "$@" >"$log" 2>&1 </dev/null || status=$?
    kill $ticker 2>/dev/null || true
    wait $ticker 2>/dev/null || true
    [ ! -t 2 ] || printf '\r\033[K' >&2
    if [ $status = 0 ]; then
        echo "$title: done in $((SECONDS - start)) s" >&2
    else
        sed '/^progress:/d' "$log" | tail -n 60 >&2
        echo "$title: failed" >&2
    fi
    rm -f "$log"
    return $status
}

# install_packages NAME...: installs the Debian packages that are missing.
install_packages() {
    ! command -v python3 >/dev/null || check_python  # if there is none, apt brings it
    if ! command -v apt-get >/dev/null; then
        echo "$0: no apt-get here; make sure that the equivalents of these packages are installed: $*" >&2
        return
    fi
    local name missing=()
    for name; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) = installed* ]] || missing+=("$name")
    done
    [ ${#missing[@]} = 0 ] && return
    need_root
    apt-get -qq update
    for name in "${missing[@]}"; do
        [[ $(LC_ALL=C apt-cache policy "$name") = *"Candidate: "[0-9]* ]] ||
            fail "apt has no package $name: the oldest supported releases are $OLDEST_RELEASES"
    done
    step "Installing ${#missing[@]} Debian packages" \
        env DEBIAN_FRONTEND=noninteractive apt-get -q install -y --no-install-recommends "${missing[@]}"
}

requirements() {
    python3 -B -m build_support.requirements "$@"
}

# pip_install VENV ARGUMENT...
pip_install() {
    "$1/bin/python" -m pip install --disable-pip-version-check "${@:2}"
}

# install_dependencies VENV [EXTRA...]: creates VENV if necessary.
install_dependencies() {
    local venv=$1 wanted
    shift
    wanted=$(requirements && requirements "$@") || return
    [ ! -f "$venv/requirements" ] || grep -qvxFf "$venv/requirements" <<<"$wanted" || return 0
    [ -x "$venv/bin/pip" ] || python3 -m venv "$venv" || return
    pip_install "$venv" -r <(requirements) || return
    # The tests import only a small part of their large packages.
    [ $# = 0 ] || pip_install "$venv" --no-compile -r <(requirements "$@") || return
    echo "$wanted" >"$venv/requirements"
}

# prepare VENV [EXTRA...]: installs the dependencies and the build tools, at the same time.
prepare() {
    local tools status=0
    requirements tools &
    tools=$!
    install_dependencies "$@" || status=$?
    wait $tools && return $status
}

# build_wheel FOLDER: builds in a copy, because setuptools reuses stale files from build/.
build_wheel() {
    local python copy status=0
    python=$(requirements tools) && copy=$(mktemp -d) || return
    cp -r "${SOURCES[@]}" "$copy" &&
        env -C "$copy" "$python" -c \
            'import sys, setuptools.build_meta as m; m.build_wheel(sys.argv[1], {"--global-option": "-q"})' \
            "$(realpath "$1")" || status=$?
    rm -rf "$copy"
    return $status
}

# update_wheel VENV: leaves a wheel of the current source in VENV, where tests/install finds it too.
update_wheel() {
    local source built= options title="Compiling ebpfprof"
    [ -z "${EBPFPROF_PURE-}" ] || title="Building ebpfprof uncompiled"
    source=$(find "${SOURCES[@]}" -type f -not -name '*.pyc' -print0 | sort -z | xargs -0 sha256sum | sha256sum)
    options="${EBPFPROF_PURE-},${EBPFPROF_INCREMENTAL-},${MYPYC_OPT_LEVEL-}"
    [ ! -f "$1/built-from" ] || built=$(<"$1/built-from")
    [ "$built" != "$source $options" ] || return 0
    # Keep a fully compiled wheel of the same source, so that a second demo builds nothing.
    [ -z "${EBPFPROF_PURE-}" ] || [ "$built" != "$source ,," ] || return 0
    rm -f "$1"/*.whl "$1/built-from"
    step "$title" build_wheel "$1"
    echo "$source $options" >"$1/built-from"
}

# install_wheel VENV: installs the wheel that update_wheel has left there.
install_wheel() {
    step "Installing it into $1" pip_install "$1" --force-reinstall --no-deps "$1"/*.whl
}
