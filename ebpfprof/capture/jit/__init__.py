"""The files in which JIT compilers name their code: asked for, read, and cleared away."""
