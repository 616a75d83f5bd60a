"""The GPU's schedule, which chooses a kernel and a launch geometry for each box. It needs no device.

`geometry` does so for elementwise boxes, with `tile_geometry` and `window_geometry`, and `team_geometry` for
the rows of reductions. Extents and strides may be symbolic here, and then each comparison of one is recorded
as a guard; see `memory.symbolic`.
"""
