"""Keeps many parts of the interpreter busy, until it is killed."""

import json
import re
import zlib


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def squeeze(text):
    return zlib.compress(text.encode() * 4, 9)


def squeezed(text):
    yield squeeze(text)


while True:
    rows = [{"name": f"row {n}", "value": n**9 / 7, "tags": [n, str(n)]} for n in range(200)]
    text = json.dumps(rows)
    sorted(json.loads(text), key=lambda row: row["name"])
    re.sub(r"\d+", lambda match: match[0][::-1], text[:4000])
    zlib.decompress(next(squeezed(text)))
    fibonacci(15)
