"""Names that a runtime makes unique by a counter, an address or a random word."""

import pytest

from ebpfprof.runtimes.generated_names import stable_name


@pytest.mark.parametrize(
    ("name", "stable"),
    [
        ("a/B$$Lambda$12+0x00007f2a5c000a08", "a/B$$Lambda"),
        ("La/B$$Lambda$3/1831932724;::run", "La/B$$Lambda;::run"),
        ("void a.B$$Lambda/0x0000000800c01000.run()", "void a.B$$Lambda.run()"),
        ("java/lang/invoke/LambdaForm$DMH+0x800000001", "java/lang/invoke/LambdaForm$DMH"),
        ("jdk/proxy2/$Proxy31", "jdk/proxy/$Proxy"),
        ("sun.reflect.GeneratedConstructorAccessor7", "sun.reflect.GeneratedConstructorAccessor"),
        ("a.B$$EnhancerBySpringCGLIB$$5f0c1a2e", "a.B$$EnhancerBySpringCGLIB"),
        ("a.B$HibernateProxy$QxTbnWpk", "a.B$HibernateProxy"),
        ("lambda_method204", "lambda_method"),
        ("Regex3_Scan", "Regex_Scan"),
        ("TRACE_17::main.lua:4", "TRACE::main.lua:4"),
        ("TRACE-2$work$9", "TRACE$work$9"),
        ("julia_solve_1893", "julia_solve"),
        ("thunk@0x7f00deadbeef", "thunk"),
        ("0x7f00deadbeef", "[unknown]"),
    ],
)
def test_the_unique_part_is_removed(name, stable):
    assert stable_name(name) == stable


@pytest.mark.parametrize(
    "name", ["a.B$1.run", "a.B.lambda$main$0", "a.Outer$Proxy2.run", "sha256", "guest-0x401000"]
)
def test_names_from_the_source_stay(name):
    assert stable_name(name) == name
