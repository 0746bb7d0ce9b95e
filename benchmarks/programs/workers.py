"""workers.py THREADS: threads that take jobs from a queue, parse or compress, and then sleep."""

import bz2
import email
import json
import queue
import random
import sys
import threading
import time

MESSAGE = "From: a@example.org\nSubject: figures\n\n" + json.dumps(list(range(300)))
STEPS = (email.message_from_string, str.split, lambda text: bz2.compress(text.encode()))


def work(jobs: queue.Queue[str], depth: int) -> None:
    if depth:
        work(jobs, depth - 1)
    while True:
        random.choice(STEPS)(jobs.get())
        time.sleep(random.random() / 5)


def main(threads: str) -> None:
    jobs = queue.Queue[str](16)
    for number in range(int(threads)):
        threading.Thread(target=work, args=(jobs, number % 20)).start()
    print("ready", flush=True)
    while True:
        jobs.put(MESSAGE)


if __name__ == "__main__":
    main(*sys.argv[1:])
