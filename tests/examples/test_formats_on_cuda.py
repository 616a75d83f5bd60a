"""The recipes of examples/formats.py give the same bytes on a GPU as on the CPU."""

import numpy as np
import pytest
from conftest import need_engine
from support import put

import tilewise as tw
from examples import formats

# The shape that a writer takes, what else it takes, and what else its reader takes.
RECIPES = {
    "mx": ((384, 1120), (), ()),
    "nvfp4": ((384, 1120), (0.003,), (0.003,)),
    "gpt_oss": ((3, 128, 1120), (), ()),
    "q8_0": ((384, 1120), (), ()),
    "q4_0": ((384, 1120), (), ()),
    "gptq": ((3, 128, 1120), (), (np.arange(384, dtype=np.int32) // 128,)),
    "awq": ((3, 128, 1120), (), ()),
    "nf4": ((384, 1120), (), ()),
    "nbits": ((6, 64, 1120), (), ()),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_writes_and_reads_the_same_bytes(name):
    shape, for_writer, for_reader = RECIPES[name]
    x, found = np.random.default_rng(0).standard_normal(shape, np.float32), []
    for engine in (need_engine("cuda"), tw.engine("cpu")):
        written = getattr(formats, f"write_{name}")(put(engine, x), *for_writer)
        written = written if isinstance(written, tuple) else (written,)
        others = (put(engine, each) if isinstance(each, np.ndarray) else each for each in for_reader)
        read = getattr(formats, f"read_{name}")(*written, *others)
        found.append([each.tobytes() for each in (*written, read)])
    assert found[0] == found[1]
