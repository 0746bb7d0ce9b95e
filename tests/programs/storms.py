"""As storms.c, for threads, forks, execs and calls."""

import os
import sys
import threading


def work(number):
    return sum(bytearray(2000)) + 2 * number


def threads(count):
    def in_thread(number):
        all_born.wait()
        results.append(work(number))

    threading.stack_size(256 << 10)
    all_born, results = threading.Barrier(count), []
    born = [threading.Thread(target=in_thread, args=(number,)) for number in range(count)]
    for thread in born:
        thread.start()
    for thread in born:
        thread.join()
    assert sum(results) == count * (count - 1)


def forks(count, *command):
    for _ in range(count):
        if not os.fork():
            if command:
                os.execv(command[0], command)
            os._exit(work(21))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 42


def execs(count):
    forks(count, sys.executable, "-ISc", "exit = __import__('posix')._exit; exit(42)")


def calls(count):
    assert all(work(number) == 2 * number for number in range(count))


print("ready", flush=True)
sys.stdin.buffer.read(1)
globals()[sys.argv[1]](int(sys.argv[2]))
print("done", flush=True)
sys.stdin.read()
