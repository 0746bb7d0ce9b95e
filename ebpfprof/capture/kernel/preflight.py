# FORWARD MODULE ebpfprof.capture.preflight
from ebpfprof.capture.preflight import check_host as check_host  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_system_calls as check_system_calls  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import refused_calls as refused_calls  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import kernel_version as kernel_version  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_kernel as check_kernel  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_proc as check_proc  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_clock as check_clock  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import holds as holds  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import is_filtered as is_filtered  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_capabilities as check_capabilities  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_frequency as check_frequency  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import lockdown_mode as lockdown_mode  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import check_lockdown as check_lockdown  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import load_trial_program as load_trial_program  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.capture.preflight import explain_refusal as explain_refusal  # FORWARD  # noqa  # fmt: skip  # isort: skip
