"""The common part of the runtimes whose frames BPF lists (bpf/runtimes.h).

reader.py    what a runtime implements: its layout, its names, and its blocked threads
lists.py     the form of a list
names.py     caches the site of each listed frame
lister.py    tells BPF about a runtime, and gets the list of each sample
merge.py     replaces the evaluator's native frames with the listed ones
runtime.py   the `Runtime` of an interpreter, which is made of these
"""
