"""Decodes what each CPU's instructions do to a frame, in the terms of `effects`."""

from importlib import import_module

from ebpfprof.arch.descriptor import Arch
from ebpfprof.arch.instructions.effects import Decoder


def has_capstone() -> bool:
    """capstone has no build for some CPUs. It is loaded only on demand."""
    try:
        import_module(f"{__name__}.libcapstone")
    except ImportError:
        return False
    return True


def decoder_for(arch: Arch) -> Decoder | None:
    try:
        classifier = import_module(f"{__name__}.{arch.decoder_module}")
        decoder: Decoder = classifier.decoder(arch.word_size)
    except ImportError:
        return None
    return decoder
