# Each JVM warms up and is stopped. Then they run in turn, while one capture is made.
pids=
start() { # NAME ARGUMENT...
    name=$1
    shift
    /opt/jre/bin/java -XX:+PerfDisableSharedMem -Dnatives=/opt/classes/natives.so -cp /opt/classes \
        -Xmx128m -Dfile.encoding=UTF-8 @/opt/as-named "$@" >/tmp/$name 2>&1 &
    until grep -q ^ready /tmp/$name || ! kill -0 $!; do sleep 1; done
    cp /tmp/$name $name.lines
    echo $! >$name.pid
    pids="$pids $!"
}
start interpreter -Xint demo.Chain spin
kill -STOP $!
start c1 -Xbatch -XX:TieredStopAtLevel=1 demo.Chain spin
kill -STOP $!
start c2 -Xbatch -XX:-TieredCompilation demo.Chain spin
kill -STOP $!
start deoptimised -Xbatch -XX:-TieredCompilation demo.Churn deoptimised
kill -STOP $!
start loop -Xbatch -XX:-TieredCompilation -XX:+UseG1GC demo.Checksums
kill -STOP $!
start workout -XX:+UseG1GC demo.Workout calls adapters handles intrinsics exceptions garbage
sleep 15
kill -STOP $!

hertz=49 sh capture.sh java --pid $(echo $pids | tr ' ' ,) <<END
for pid in $pids; do kill -CONT \$pid; sleep 3; kill -STOP \$pid; done
kill -CONT $!; sleep 30; kill -STOP $!
END
kill -KILL $pids

start blocked -Xbatch -XX:TieredStopAtLevel=1 demo.Chain sleep
sleep 1
ebpfprof --mode wall --pid $! -d 1s --raw blocked.capture 2>blocked.err
echo $? >blocked.status
kill -KILL $!
