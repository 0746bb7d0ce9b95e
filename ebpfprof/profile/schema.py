"""Protobuf's message classes for the project's .proto files.

The package ships compiled descriptors rather than generated code, which would tie it to the
version of protobuf that built it.
"""

import os
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_ROOT = os.path.dirname(os.path.dirname(__file__))


def message_class(package: str, name: str) -> Any:
    """`package` is the one that holds the .proto file."""
    return message_factory.GetMessageClass(_pool(package).FindMessageTypeByName(f"ebpfprof.{name}"))


@cache
def _pool(package: str) -> Any:
    pool = descriptor_pool.DescriptorPool()
    with open(f"{_ROOT}/{package}/{package}.descriptor", "rb") as file:
        for proto in descriptor_pb2.FileDescriptorSet.FromString(file.read()).file:
            pool.Add(proto)
    return pool


ProfileMessage = message_class("profile", "pprof.Profile")
SampleMessage = message_class("profile", "pprof.Sample")
