"""When an option is given twice, either both values are used or it is an error."""

from argparse import ArgumentTypeError

import pytest

from ebpfprof.cli import commands
from ebpfprof.cli.main import main
from ebpfprof.errors import UsageError

SAMPLES = ("7", "9", "2M", "4M", "1M", "1h", "2h", "5%", "6%", "/", "/usr", "a=int", "b=str", "fp")


def two_values(action):
    found = {}
    for text in action.choices or (*SAMPLES, "no-fp"):
        try:
            found.setdefault(repr(action.type(text) if action.type else text), text)
        except (ArgumentTypeError, ValueError):
            continue
    return list(found.values())[:2]


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_every_option_of_every_command(name):
    parser = commands.load(name).parser()
    operands = ["x" for each in parser.arguments() if not each.option_strings and each.required]
    for action in parser.arguments():
        if not action.option_strings or action.nargs == 0:
            continue
        first, second = two_values(action)
        words = [action.option_strings[0], first, action.option_strings[-1], second]
        try:
            parsed = parser.parse_known_args([*operands, *words])[0]
        except UsageError as error:
            outcome = str(error)
        else:
            outcome = getattr(parsed, action.dest)
        if isinstance(outcome, list):
            assert len(outcome) == 2, words
        else:
            assert "is given twice" in str(outcome) or " once: " in str(outcome), words


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-e page-faults -e cpu-clock", "-e is given twice"),
        ("top --inline --no-inline", "give either --inline or --no-inline"),
        ("agent --label a=1 --label b=1 --label a=2", "--label for 'a' is given twice"),
        ("trace -f x --log x --args f=int --args f=str", "--args for 'f' is given twice"),
    ],
)
def test_the_error_names_the_option(capfd, words, message):
    assert main([*words.split(), "--", "/no/such/program"]) == 2
    assert message in capfd.readouterr().err


def test_the_same_value_may_be_repeated():
    parsed = commands.load("record").parser().parse_args(["-F", "1k", "-v", "-F", "1000", "-v"])
    assert parsed.frequency == 1000
