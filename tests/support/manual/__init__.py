"""Runs the examples in the manual exactly as they are written.

`examples` finds them in the Markdown, `sandbox` is the isolated host that they run on, and `page`
types them into its shell.

To add an example, write it in its page, and add a `page.example(...)` to that page's test in
tests/docs. If no test can run it, add it to `examples.TESTED_ELSEWHERE` with the reason.
"""
