"""shop_client.py PORT: sends requests to Shop.java on four connections. Prints a line for 1,000."""

import random
import string
import sys
from http.client import HTTPConnection
from itertools import count, cycle


def request(number: int) -> tuple[str, str, str | None]:
    if number % 3 == 0:
        return "GET", f"/search?{random.choice(string.ascii_lowercase)}.*[0-4]", None
    if number % 3 == 1:
        return "GET", "/sums", None
    rows = (f'<order id="{number + row}">{random.random() * 999:.2f}</order>' for row in range(20))
    return "POST", "/put", f"<orders>{''.join(rows)}</orders>"


def main(port: str) -> None:
    random.seed(1)
    connections = [HTTPConnection("127.0.0.1", int(port)) for _ in range(4)]
    for number, connection in zip(count(), cycle(connections)):
        if number >= len(connections):
            connection.getresponse().read()
        connection.request(*request(number))
        if number % 1000 == 999:
            print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
