"""The step that runs a program with folds over a tile of rows.

The step takes a "batch" of rows through one pass after another, while those rows stay in the cache. A "row
value" is one that is the same for a whole row, such as its mean. Row values are computed between the passes,
with a lane for each row. Within a pass, the lanes lie either along one row (`along.py`), or across several,
with a row in each lane (`across.py`). `writer.py` has what those two share.

An ordered fold, such as a sum of floats, must merge in one fixed tree of adjacent pairs (`trees.py`). Its
leaves go to a buffer, and from there through the tree a "group" at a time, so the walk over memory need not
line up with the tree. Where it does line up, the program runs on several registers at once, and those are
merged before they are stored. An unordered fold just keeps an accumulator.
"""
