"""The planner, which turns a dataflow graph into a plan. It knows no device.

Start at `planner.plan`. The modules, in the order in which it uses them:

    rewrites                     applies the rewrites of the next five lines to a front end's graph
    spatial, band_passes         write each pool and resampling as passes over runs of neighbours
    pooling, resampling          say what those passes are
    early_lookups                rewrites a lookup of a few computed entries so that only those are computed
    scatters                     rewrites each scatter as writes whose order does not matter
    pixel_lookups                rewrites a lookup of whole pixels as one of words
    problem, aliases, padding    rewrite the graph and its outputs into the form that is planned
    constraints, updates         say what must be kept in separate kernels
    cuts, cones, anchors, cost   choose the values that are stored in memory
    partition                    gathers those values and the outputs into fusion groups
    stages                       builds the stage of each group, by means of the next three lines
    parts, subdivision           cut a group's domain into parts
    placement, lowering          find the operands of a part, and record its program
    offsets, boxes, rows         cover a part with loop nests
    scan_rows                    cuts the rows of a scan into blocks
    splitting, scan_splitting    turn a reduction or a scan over very long rows into several stages
    plan                         holds the result
"""
