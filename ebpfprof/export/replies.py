# FORWARD MODULE ebpfprof.export.exporter
from ebpfprof.export.exporter import Attempts as Attempts  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import OUTAGES as OUTAGES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import _CHECK_URL as _CHECK_URL  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import _CHECK_CREDENTIALS as _CHECK_CREDENTIALS  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import _CURES as _CURES  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import check_reply as check_reply  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import _operators_mistake as _operators_mistake  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import _retry_after_s as _retry_after_s  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.export.exporter import _date as _date  # FORWARD  # noqa  # fmt: skip  # isort: skip
