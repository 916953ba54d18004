"""Its presence puts this folder on sys.path, so that every suite can import `ranks`."""

collect_ignore = ["torch_suite"]
