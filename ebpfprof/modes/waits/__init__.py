"""The modes `offcpu` and `wall`."""
