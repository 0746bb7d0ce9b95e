"""Checks a layout against what every JVM contains, so that an unknown JDK gives no wrong name."""

from ebpfprof.runtimes.hotspot.layout import VmLayout
from ebpfprof.runtimes.hotspot.methods import NO_INDEX
from ebpfprof.runtimes.hotspot.vm import Vm

_MAX_METHODS = 16


def misread_part(vm: Vm, layout: VmLayout, load_bias: int) -> str:
    """The part of the JVM that does not read as it should. Empty if there is none."""
    if not vm.interpreter.is_understood():
        return "interpreter"
    if not (vm.has_code_at(vm.interpreter.start) and vm.has_code_at(vm.call_stub_return)):
        return "code cache"
    object_class = vm.memory.word(load_bias + layout.object_class_at)
    if not object_class:  # it is not loaded yet, or an older raw capture lacks it
        return ""
    blob = vm.code_cache.blob_at(vm.interpreter.end - 1)
    if blob is None or blob.name != "Interpreter" or not blob.contains(vm.interpreter.start):
        return "code cache"
    return "" if _has_methods_of_object(vm, layout, object_class) else "methods"


def _has_methods_of_object(vm: Vm, layout: VmLayout, object_class: int) -> bool:
    """Finds `toString`, and checks all that is read for a method."""
    methods = vm.memory.word(object_class + layout.class_methods)
    for index in range(min(vm.memory.int32(methods), _MAX_METHODS)):
        method = vm.methods.read(vm.memory.word(methods + layout.first_method + 8 * index))
        if method is not None and method.function.system_name == "java.lang.Object.toString()":
            is_file_right = method.holder.file in ("Object.java", "")  # jlink can strip it
            return is_file_right and method.first_index_with_line() in (0, NO_INDEX)
    return False
