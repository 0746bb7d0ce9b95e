# capture.sh NAME TARGET...: captures the target while the commands on standard input run.
name=$1
shift
ebpfprof -F ${hertz:-199} --raw $name.capture "$@" 2>>$name.err &
while [ ! -e $name.capture ] && kill -0 $!; do
    sleep 0.2
done
sh >$name.out 2>>$name.err
kill $!
wait $!
echo $? >$name.status
