"""The thread that runs callbacks for readable descriptors."""

import os
import threading
from contextlib import closing

import pytest

from ebpfprof.capture.watcher import WatcherThread


def test_a_callbacks_exception_reaches_the_caller_of_check():
    was_called = threading.Event()

    def fail():
        was_called.set()
        raise ValueError("from the callback")

    with closing(WatcherThread("test")) as watcher, open(os.eventfd(1), "rb") as readable:
        watcher.watch(readable.fileno(), fail)
        watcher.start()
        assert was_called.wait(60)
        watcher.stop()
        with pytest.raises(ValueError, match="from the callback"):
            watcher.check()
