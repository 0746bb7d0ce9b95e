# Shared by the scripts beside it, which run from the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

OLDEST_RELEASES="Debian 12 and Ubuntu 24.04"
RUN_PACKAGES=(libbpf1 python3-venv python3-dev gcc libc6-dev)
SOURCES=(arch bpf ebpfprof LICENSE MANIFEST.in README.md pyproject.toml setup.py)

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

# install_packages NAME...: those of Debian's packages that are missing.
install_packages() {
    ! command -v python3 >/dev/null || check_python  # if there is none, apt brings it
    if ! command -v apt-get >/dev/null; then
        echo "$0: no apt-get here; see to it yourself that the likes of these are installed: $*" >&2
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
            fail "apt has no package $name: the oldest releases that will do are $OLDEST_RELEASES"
    done
    echo "Installing ${missing[*]}" >&2
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# install_ebpfprof VENV [EXTRAS]: built from a copy, so that no stale build/ is left or reused.
# The wheel stays in VENV, for the tests of installing.
install_ebpfprof() {
    check_python
    [ -x "$1/bin/pip" ] || python3 -m venv "$1"
    local copy status=0 state
    state=$(find "${SOURCES[@]}" -type f -not -name '*.pyc' -print0 | sort -z | xargs -0 sha256sum | sha256sum)
    state+=" ${2-}"
    [ -f "$1/built-from" ] && [ "$(<"$1/built-from")" = "$state" ] && return
    copy=$(mktemp -d)
    cp -r "${SOURCES[@]}" "$copy"
    echo "Building ebpfprof into $1" >&2
    local pip=("$1/bin/pip" --quiet --disable-pip-version-check)
    rm -f "$1"/*.whl
    "${pip[@]}" wheel --no-deps --wheel-dir "$1" "$copy" &&
        "${pip[@]}" install --force-reinstall --no-deps "$1"/*.whl &&
        "${pip[@]}" install "$(echo "$1"/*.whl)${2:+[$2]}" || status=$?
    rm -rf "$copy"
    [ $status != 0 ] || echo "$state" >"$1/built-from"
    return $status
}
