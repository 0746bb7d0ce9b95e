# Runs the guest's own python3 and xz, each for some CPU time.
cat /tmp/busy
ulimit -t 3
xz --threads=1 --stdout $(yes /usr/bin/python3 | head -n 20) >/dev/null
exit 0
