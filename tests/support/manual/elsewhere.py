"""The examples that are not run as written, and the test that comes nearest to each."""

import re

# A command's start, and a test. None is for what nothing checks, which its page has to admit.
ELSEWHERE = {
    # These are what runs the tests.
    r"(sudo )?scripts/test\b": "test_the_test_script_takes_its_options",
    # Each takes minutes, on a quiet machine.
    r"(\S+ )*\S*python benchmarks/": "test_benchmarks_take_their_arguments",
    # A boot takes too long to spend on one command: the same options serve one boot for all.
    r"vagrant/run \S+ -- uname": "test_guest_is_the_machine_it_is_named_for",
    r"vagrant/run \S+ --share ": "test_arguments_output_and_status_pass_through",
    r"ebpfprof replay .*\$\(vagrant/run ": "test_guests_capture_replays_on_the_host",
    # It compiles all of Go's runtime anew.
    r"go build -pgo=": "test_profile_leads_to_decisions",
    r"cd vagrant && vagrant up": None,
}


def is_elsewhere(example):
    return any(re.match(start, example.text) for start in ELSEWHERE)
