# Runs the guest's own python3 and xz, each until the kernel ends it for its CPU time.
ulimit -t 3
python3 busy.py
xz --threads=1 --stdout $(yes /usr/bin/python3 | head -n 20) >/dev/null
exit 0
