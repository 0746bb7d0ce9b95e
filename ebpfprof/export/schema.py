"""Protobuf's classes for the .proto files beside this one."""

import os

from ebpfprof.profile.schema import message_classes

_message_class = message_classes(os.path.join(os.path.dirname(__file__), "export.descriptor"))
PyroscopeRequest = _message_class("pyroscope.Request")
OtlpRequest = _message_class("otlp.Request")
OtlpResponse = _message_class("otlp.Response")
OtlpStatus = _message_class("otlp.Status")
