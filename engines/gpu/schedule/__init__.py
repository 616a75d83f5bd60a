"""The GPU's schedule, which chooses a kernel and a launch geometry for each box. It needs no device.

`geometry` does so for elementwise boxes, with `tile_geometry` and `bundle_geometry`, and `team_geometry`,
`scan_geometry` and `scatter_geometry` for rows. Extents and strides may be symbolic here, and then each
comparison of one is recorded as a guard; see `memory.symbolic`.
"""
