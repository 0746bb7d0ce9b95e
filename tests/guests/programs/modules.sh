# Modules take one address in turn. A process with a module's name spins in it.
spin() {
    ln -s /usr/bin/sh /tmp/$1
    grep "^$1 " /proc/modules >>modules
    timeout $2 /tmp/$1 -c "while :; do echo 1 >/sys/module/$1/parameters/spin; done"
}

spin early 2
rmmod early
insmod brief.ko
spin brief 0.1
rmmod brief
insmod passing.ko
spin passing 4
rmmod passing
insmod staying.ko
spin staying 4
exit 0
