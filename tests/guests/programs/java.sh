# Each JVM warms up and is stopped. Then they run in turn, while one capture is made.
cat >/tmp/spin <<'END'
# spin PID SECONDS: lets a stopped process use that much CPU time.
used() { awk '{ print int(($14 + $15) / 100) }' /proc/$1/stat; }
goal=$(($(used $1) + $2))
kill -CONT $1
while [ $(used $1) -le $goal ]; do sleep 0.5; done
kill -STOP $1
END

start() { # NAME ARGUMENT...
    name=$1
    shift
    /opt/jre/bin/java -XX:+PerfDisableSharedMem -Dnatives=/opt/classes/natives.so -cp /opt/classes \
        -Xmx128m -Dfile.encoding=UTF-8 @/opt/as-named "$@" >/tmp/$name 2>&1 &
    until grep -q ^ready /tmp/$name || ! kill -0 $!; do sleep 1; done
    cp /tmp/$name $name.lines
    echo $! >$name.pid
}

pids=
start_stopped() {
    start "$@"
    kill -STOP $!
    pids="$pids $!"
}

start_stopped interpreter -Xint demo.Chain spin
start_stopped c1 -Xbatch -XX:TieredStopAtLevel=1 demo.Chain spin
start_stopped c2 -Xbatch -XX:-TieredCompilation demo.Chain spin
start_stopped deoptimised -Xbatch -XX:-TieredCompilation demo.Churn deoptimised
start_stopped loop -Xbatch -XX:-TieredCompilation -XX:+UseG1GC demo.Checksums
start_stopped workout -XX:+UseG1GC demo.Workout calls adapters handles intrinsics exceptions garbage
sh /tmp/spin $! 15

hertz=49 sh capture.sh java --ring-size 64M --pid $(echo $pids | tr ' ' ,) <<END
for pid in $pids; do sh /tmp/spin \$pid 2; done
sh /tmp/spin $! 25
END
kill -KILL $pids

start blocked -Xbatch -XX:TieredStopAtLevel=1 demo.Chain sleep
until grep -q '^73 ' /proc/$!/task/*/syscall; do sleep 0.5; done # pause, which is ppoll here
ebpfprof --mode wall --pid $! -d 1s --raw blocked.capture 2>blocked.err
echo $? >blocked.status
kill -KILL $!
