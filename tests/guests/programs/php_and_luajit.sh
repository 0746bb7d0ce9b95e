# Each interpreter waits for input, runs its cases in turn, and waits again.
export LD_LIBRARY_PATH=/opt/lib
pids=
start() { # NAME COMMAND...
    name=$1
    shift
    mkfifo /tmp/$name.input
    "$@" <>/tmp/$name.input >/tmp/$name.output 2>&1 &
    until grep -q ready /tmp/$name.output || ! kill -0 $!; do sleep 0.5; done
    echo $! >$name.pid
    pids="$pids${pids:+,}$!"
}
php_cases="2 block calls generators garbage fibers block"
jit="-dzend_extension=/opt/lib/opcache.so -dopcache.enable_cli=1 -dopcache.jit_buffer_size=16M"
start php /opt/php -n /opt/chains.php $php_cases
start php-jit /opt/php -n $jit -dopcache.file_update_protection=0 /opt/chains.php $php_cases
lua_cases="/opt/chains.so 2 block callbacks inlined coroutines recursion garbage block"
start luajit /opt/luajit /opt/chains.lua $lua_cases
start luajit-off /opt/luajit -joff /opt/chains.lua $lua_cases

hertz=49 sh capture.sh running --pid $pids <<'END'
for name in php php-jit luajit luajit-off; do
    echo >/tmp/$name.input
    until [ $(grep -c ready /tmp/$name.output) = 2 ] || ! kill -0 $(cat $name.pid); do sleep 1; done
done
END
ebpfprof --mode wall --pid $pids -d 1s --raw blocked.capture 2>blocked.err
echo $? >blocked.status
kill -KILL $(echo $pids | tr , ' ')
