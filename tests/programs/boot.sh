# boot.sh ROOT FOLDER...: makes ROOT the root, with each FOLDER of the host read-only, and runs
# systemd. The caller gives it new PID, mount, cgroup, UTS, IPC and network namespaces.
set -eu
mount --bind "$1" "$1"
cd "$1"
shift
for folder; do
    mkdir -p ".$folder"
    mount --bind -o ro "$folder" ".$folder"
done
mount --bind debug usr/lib/debug

# Read-only, so that systemd changes no setting of the host's kernel.
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty; do
    touch dev/$device
    mount --bind /dev/$device dev/$device
done
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
touch dev/console
mount --bind console dev/console

pivot_root . .
umount -l .
cd /
# Of the host's units and generators it sees none.
exec env -i container=test SYSTEMD_UNIT_PATH=/etc/systemd/system \
    SYSTEMD_GENERATOR_PATH=/none SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/none \
    setpriv --bounding-set=-sys_boot,-sys_module,-sys_rawio,-sys_time,-mac_admin,-audit_control \
    /lib/systemd/systemd --log-target=console --log-color=no --show-status=no
