"""Node.js: JavaScript frames, named from V8's heap.

    frame -> JSFunction -> SharedFunctionInfo -> ScopeInfo (name), Script (file and source)
    PC -> Code -> source positions, inlined functions

Closures move at each collection, so BPF reads the first two links at the sample. All else is in
the old generation, and is read later and checked against a hash from BPF.
"""
