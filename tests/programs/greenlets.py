"""Two greenlets that start at different depths, and take turns. Others end at once."""

import time

from greenlet import greenlet


def burn():
    for _ in range(20000):
        pass


def task():
    while True:
        burn()
        main.switch()


def start_below(depth):
    if depth:
        return next(map(start_below, [depth - 1]))
    started = greenlet(task)
    started.switch()
    return started


main = greenlet.getcurrent()
tasks = [start_below(0), start_below(5)]
print("ready", flush=True)
while time.process_time() < 60:
    for each in tasks:
        each.switch()
    for _ in range(100):
        greenlet(int).switch()
