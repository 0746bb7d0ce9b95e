# Settings that no test may change on the host.
without_sys_admin() {
    python3 -S -c 'import ctypes, os, sys
ctypes.CDLL(None).prctl(24, 21, 0, 0, 0)  # PR_CAPBSET_DROP
os.execvp(sys.argv[1], sys.argv[1:])' "$@"
}

echo 3 >/proc/sys/kernel/perf_event_paranoid
echo 2 >/proc/sys/kernel/kptr_restrict
mount -t securityfs securityfs /sys/kernel/security
echo confidentiality >/sys/kernel/security/lockdown
umount /sys/kernel/security  # as in a container, so that doctor cannot just read the setting
without_sys_admin ebpfprof doctor --json perf-events kernel-symbols lockdown >doctor.json
