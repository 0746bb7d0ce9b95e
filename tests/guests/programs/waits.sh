# Wall time of tests/programs/waits.c: blocked since before the start, and in more sleeps than -F
# allows stacks for. A guest has no disk, but readers of the same page wait for I/O all the same.
mkfifo /tmp/silence
/opt/waits blocked <>/tmp/silence >blocked.out &
blocked=$!
until [ -s blocked.out ]; do sleep 0.2; done
ln -s /opt/waits /tmp/naps
hertz=99 sh capture.sh waits --all --mode wall <<END
/tmp/naps naps 500 1000000
for n in 1 2 3; do cat /usr/bin/[a-d]* >/dev/null & done; wait
END
kill $blocked
