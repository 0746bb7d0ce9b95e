"""Debian's PHP and LuaJIT on arm64: captured in the guest, and replayed on the host."""

import pytest
from guests.boot import Boot, labelled

from support import luajit, php
from support.luajit import assert_lua_chain, case, frame
from support.php import assert_php_chain, own

pytestmark = [pytest.mark.full, pytest.mark.timeout(660)]

MAIN = "/opt/chains.php"


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    return Boot("arm64", ["php_and_luajit"], tmp_path_factory.mktemp("scripts") / "share")


def process(guest, capture, name):
    return labelled(guest.replayed(capture), "pid", int(guest.read(f"{name}.pid")))


def test_nearly_all_stacks_are_complete(guest):
    stats = guest.replayed("running").stats
    assert stats["complete_share"] >= 0.98, stats["ended_in"]


@pytest.mark.parametrize("name", ["php", "php-jit"])
def test_php(guest, name):
    recorded = process(guest, "running", name)
    callback = *own("calls"), "array_map", *own("Basket::total")
    assert_php_chain(recorded, MAIN, *callback, php.SPIN, at_least=3)
    assert_php_chain(recorded, MAIN, *own("generators", "delegate", "relay", "produce", "spin"))
    assert_php_chain(recorded, *own("in_fiber", "spin"))
    assert_php_chain(process(guest, "blocked", name), MAIN, *own("block"), "fread", at_least=1)


@pytest.mark.parametrize("name", ["luajit", "luajit-off"])
def test_luajit(guest, name):
    recorded = process(guest, "running", name)
    callback = "native_relay", frame("function", "local callback"), frame("area", "function Shape:")
    assert_lua_chain(recorded, case("callbacks"), *callback, frame("count"), at_least=10)
    assert_lua_chain(recorded, case("inlined"), frame("middle"), frame("innermost"), "native_spin")
    body = "coroutine.resume", frame("function", "coroutine.create"), frame("produce")
    assert_lua_chain(recorded, case("coroutines"), *body, *luajit.SPIN)
    assert recorded.samples(frame("fibonacci")) >= 30
    assert recorded.samples(case("garbage")) >= 30
    assert_lua_chain(process(guest, "blocked", name), case("block"), "native_block", at_least=1)
