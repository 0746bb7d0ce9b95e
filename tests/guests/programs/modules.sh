# Modules are loaded at the same address, one after another. Each runs in a process of its name.
# Our parent is a recording, and its parent an agent.
agent=$(awk '/^PPid/ {print $2}' /proc/$PPID/status)

# Waits until both have read their rings again, which is certain after three different polls.
await_readings() {
    for pid in $PPID $agent; do
        waits=0 last=
        while [ $waits -lt 3 ]; do
            sleep 0.3
            grep -qE 'epoll|ep_poll' /proc/$pid/wchan || continue
            now=$(grep ^voluntary /proc/$pid/status)
            [ "$now" = "$last" ] || waits=$((waits + 1))
            last=$now
        done
    done
}

spin() { # NAME TIMES
    ln -s /usr/bin/sh /tmp/$1
    grep "^$1 " /proc/modules >>modules
    /tmp/$1 -c "n=$2; while [ \$((n -= 1)) -ge 0 ]; do echo 1 >/sys/module/$1/parameters/spin; done"
}

spin early 30
rmmod early
insmod brief.ko
spin brief 5
rmmod brief
insmod passing.ko
await_readings
spin passing 30
await_readings
rmmod passing
insmod staying.ko
await_readings
spin staying 30
