# Two recordings, neither of which may see a process that spins outside them the whole time.
while :; do /tmp/outsider chain; done >outsider.out &

unshare -p -f --mount-proc sh capture.sh namespace --all <<END
/tmp/insider chain
unshare -p -f /tmp/nested chain
END

target=/sys/fs/cgroup/target
mkdir -p $target/below
sh capture.sh cgroup --cgroup $target <<END
sh -c 'echo \$\$ >$target/cgroup.procs; exec /tmp/insider chain'
sh -c 'echo \$\$ >$target/below/cgroup.procs; exec /tmp/nested chain'
END
kill $!
