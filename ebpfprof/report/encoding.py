# FORWARD MODULE ebpfprof.report.unique_names
from ebpfprof.report.unique_names import encode_file as encode_file  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.unique_names import encode_file_as_shown as encode_file_as_shown  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.unique_names import encoded as encoded  # FORWARD  # noqa  # fmt: skip  # isort: skip
from ebpfprof.report.unique_names import encoded_as_shown as encoded_as_shown  # FORWARD  # noqa  # fmt: skip  # isort: skip
