"""Protobuf's classes for profile.proto.

The package ships the compiled descriptor rather than generated code, which would tie
it to the version of protobuf that built it.
"""

import os
from collections.abc import Callable
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def message_classes(descriptor_path: str) -> Callable[[str], Any]:
    """Finds them by their names within the package `ebpfprof`."""
    pool = descriptor_pool.DescriptorPool()
    with open(descriptor_path, "rb") as file:
        for proto in descriptor_pb2.FileDescriptorSet.FromString(file.read()).file:
            pool.Add(proto)
    find = pool.FindMessageTypeByName
    return lambda name: message_factory.GetMessageClass(find(f"ebpfprof.{name}"))


_message_class = message_classes(os.path.join(os.path.dirname(__file__), "profile.descriptor"))
ProfileMessage = _message_class("pprof.Profile")
SampleMessage = _message_class("pprof.Sample")
