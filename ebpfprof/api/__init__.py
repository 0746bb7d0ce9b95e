"""What `import ebpfprof` offers. It changes nothing in the process that calls it."""
