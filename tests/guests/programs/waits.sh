# Wall time of two processes of tests/programs/waits.c: one that was blocked before the start,
# and one whose naps are far more than -F allows stacks for.
mkfifo /tmp/silence
/opt/waits blocked <>/tmp/silence >blocked.out &
blocked=$!
until [ -s blocked.out ]; do sleep 0.2; done
ln -s /opt/waits /tmp/naps
echo '/tmp/naps naps 500 1000000' | sh capture.sh waits --all --mode wall -F 99
kill $blocked
