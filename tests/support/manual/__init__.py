"""Runs the examples of the README and docs/ as they are written.

To add an example, write it in its page, and give it a `page.run` in that page's test in
tests/live/test_examples.py or tests/runtimes/test_runtime_examples.py. What no test can run goes
into `elsewhere.py`, with the reason.
"""
