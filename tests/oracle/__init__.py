"""Steps real programs on emulated CPUs, and checks the unwinder at every instruction."""
