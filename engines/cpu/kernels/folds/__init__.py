"""The step that runs a program with folds over a tile of rows.

It takes a batch of rows through one pass after another, while they stay in the cache. What is one for a row
is computed between the passes, with a lane for each row. An ordered fold's leaves go to a buffer, and from
there through the tree a group at a time, so the walk over memory need not line up with the tree. Where it
does, the program runs on several registers at once, and those are merged before they are stored.
"""
