"""Go on arm64, which has a link register, and its own ways between stacks."""

import pytest
from guests.golang import GUEST
from guests.visit import labelled

from support.golang import CHAINS, assert_chain


@pytest.mark.parametrize("case", CHAINS)
def test_chain(visit, case):
    recorded = labelled(visit(GUEST).replayed("go"), "comm", f"go-{case}")
    # Under emulation, starting up and taking signals draw many samples.
    assert_chain(recorded, case, at_least=5, strays=8)
