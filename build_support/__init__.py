"""Builds what is not in git. Used by setup.py, scripts/ and vagrant/; never installed.

generated.py builds the BPF objects and protobuf descriptors, and extensions.py the compiled
modules. The other modules keep results between builds.
"""
