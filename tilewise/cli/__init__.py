"""The commands of `python -m tilewise`, which are `info` and `bench`."""
