"""The layout of a job, which is the table that tells the native driver what to run.

A job is an array of 64-bit words. A "position" is a byte offset from its start. It holds no address of an
operand, so one job serves every launch; each launch brings a word for each argument of the stage.

    job      BOX_COUNT, IS_SERIAL, and then the position of each box
    box      the position of its tiling, and then (argument, offset) for each operand
    tiling   the header below, each operand's addressing, each buffer's offset in the scratch memory,
             each loop's (extent, a stride for each operand), and the words of each step

The loops of a tiling go from tile to tile, innermost first. Boxes of one geometry share a tiling.
"""

from ..kernels.lookahead import MAX_SLOTS

BOX_COUNT, IS_SERIAL, JOB_HEADER_WORDS = range(3)
(
    TILE_COUNT,
    TILE_WORK,  # the cost of one tile, as the number of bytes that could be moved in that time
    SCRATCH_BYTES,  # of all the buffers of one thread
    OPERAND_COUNT,
    BUFFER_COUNT,
    LOOP_COUNT,
    STEP_COUNT,
    TILING_HEADER_WORDS,
) = range(8)
(
    STEP_FUNCTION,
    STEP_PARAMETERS,  # their position
    STEP_SOURCE,  # if not 0, an operand; the step is skipped while that stays where it was for the last tile
    STEP_WORDS,
) = range(4)

# An operand's addressing says what its slot holds.
BYTES = 0  # an address in bytes
HALF_BYTES = 1  # an address in half bytes; this bit is also the shift from bytes
BY_VALUE = 2  # the address of the argument's own word, which holds a scalar
COUNTER = 4  # only the offset

MAX_OPERANDS = MAX_SLOTS // 2  # of a program, as each may also need a slot for a buffer
