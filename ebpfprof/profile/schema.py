"""Protobuf's classes for profile.proto.

The package ships the compiled descriptor rather than generated code, which would tie
it to the version of protobuf that built it.
"""

import os
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def _message_class(pool: descriptor_pool.DescriptorPool, name: str) -> Any:
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ebpfprof.pprof.{name}"))


def _load_pool() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    with open(os.path.join(os.path.dirname(__file__), "profile.descriptor"), "rb") as file:
        for proto in descriptor_pb2.FileDescriptorSet.FromString(file.read()).file:
            pool.Add(proto)
    return pool


_POOL = _load_pool()
ProfileMessage = _message_class(_POOL, "Profile")
SampleMessage = _message_class(_POOL, "Sample")
