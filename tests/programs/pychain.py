"""pychain.py LIBRARY SECONDS CASE...: known chains of Python and C, for every version from 3.8."""

import asyncio
import contextlib
import ctypes
import os
import sys
import threading
import time

native = ctypes.CDLL(sys.argv[1])
Callback = ctypes.CFUNCTYPE(None)


def spin():
    end = time.thread_time() + float(sys.argv[2])
    while time.thread_time() < end:
        native.native_spin()


class Shape:
    def __init__(self):
        self.größe()

    def größe(self):  # noqa: PLC2401
        spin()


def calls():
    def called_back():
        Shape()

    native.native_relay(Callback(called_back))


def produce():
    yield spin()


def delegate():
    yield from produce()


def generators():
    list(delegate())


async def leaf():
    await asyncio.sleep(0)
    spin()


async def task():
    await leaf()


def coroutines():
    asyncio.run(task())


def first_thread():
    spin()


def second_thread():
    spin()


def threads():
    started = [threading.Thread(target=target) for target in (first_thread, second_thread)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()


def forked():
    if os.fork():
        os.wait()
    else:
        spin()
        os._exit(0)


def deep(levels=150):
    return deep(levels - 1) if levels else spin()


def too_deep():
    sys.setrecursionlimit(3000)
    deep(1500 if sys.version_info >= (3, 11) else 0)


def fleeting():
    """Each function is freed at once, and the next takes its place in memory."""
    end, number = time.thread_time() + float(sys.argv[2]), 0
    while time.thread_time() < end:
        number += 1
        scope = {"even": native.native_spin, "odd": Callback(native.native_spin)}
        call = "native.native_relay(odd)" if number % 2 else "even()"
        source = f"def f{number}():\n    {call}\nf{number}()"
        exec(compile(source, f"made{number}€.py", "exec"), {"native": native, **scope})


def east():
    spin()


def west():
    spin()


def alike_paths():
    """The modules take each other's places in memory, and their paths end alike."""
    for folder in ("package", "paquet\xe9", "\u5305"):
        for name in ("east", "east", "west") * 5:
            exec(
                compile("callee()", f"{name}/{folder}/__init__.py", "exec"),
                {"callee": globals()[name]},
            )


def fleeting_giant():
    """Its line table is more than BPF copies, and is freed before it can be read."""
    source = "native.native_spin()\n" * 10 + "if not native: native = [native, 1]\n" * 3000
    exec(compile(source, "giant.py", "exec"), {"native": native})


def allocate():
    for _ in range(20):
        native.native_allocate()


def block():
    print("ready", flush=True)
    native.native_block()


def blocked_thread():
    native.native_block()


def idle_threads():
    with contextlib.ExitStack() as stack:
        done = threading.Event()
        for _ in range(100):
            thread = threading.Thread(target=done.wait)
            thread.start()
            stack.callback(thread.join)
        spin()
        done.set()


class Worker(threading.Thread):
    def __init__(self, name):
        self.attribute_before_the_name = "other"
        super().__init__(name=name)

    def run(self):
        while True:
            pass


def contends():
    for name in ("a worker with a long name", "wörker"):
        Worker(name).start()
    block()


def waits():
    threading.Thread(target=blocked_thread, daemon=True).start()
    block()


for case in sys.argv[3:]:
    globals()[case]()
