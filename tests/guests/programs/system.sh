# Cases that only a recording of the whole system sees. The programs in /tmp are links to cases.c.
cpu=/sys/devices/system/cpu/cpu1/online
echo 0 >$cpu
echo 1 >$cpu
sleep 2
taskset 2 /tmp/on-cpu1 chain

service=/sys/fs/cgroup/system.slice/busy.service
mkdir -p $service
sh -c "echo \$\$ >$service/cgroup.procs; exec /tmp/in-service chain"

# The kernel's threads tear these down, and modules serve the share.
for n in 1 2 3 4 5; do unshare -n true; done
ln -s /usr/bin/sh /tmp/reads-share
/tmp/reads-share -c 'n=0; while [ $((n += 1)) -le 100 ]; do : </run/job/command; done'
