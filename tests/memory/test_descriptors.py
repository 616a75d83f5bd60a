"""Descriptors and operations as values: layouts, views, equality, repr and pickles."""

import base64
import collections
import copy
import dataclasses
import itertools
import math
import pickle
import pickletools
import re

import ml_dtypes
import numpy as np
import pytest
from harness import budget
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, sample

import tilewise as tw
from tilewise import Attr, MemoryDesc, PostOp, Scale

CPU = tw.engine("cpu")
BITS = {"f64": 64, "f32": 32, "bf16": 16, "u8": 8, "s4": 4}


def evaluated(value):
    return eval(repr(value), {name: getattr(tw, name) for name in tw.__all__})


def stored(values, tag):
    memory = CPU.create_memory(MemoryDesc(values.shape, values.dtype, tag))
    memory.handle[:] = 0xA5
    return np.frombuffer(tw.reorder(values, out=memory).tobytes(), values.dtype)


# Each offset is written out from oneDNN's definition of the tag.
@pytest.mark.parametrize(
    ("tag", "shape", "size", "offset"),
    [
        ("nchw", (2, 3, 4, 5), 120, lambda n, c, h, w: n * 60 + c * 20 + h * 5 + w),
        ("nhwc", (2, 3, 4, 5), 120, lambda n, c, h, w: n * 60 + h * 15 + w * 3 + c),
        ("chwn", (2, 3, 4, 5), 120, lambda n, c, h, w: c * 40 + h * 10 + w * 2 + n),
        ("hwio", (2, 3, 4, 5), 120, lambda o, i, h, w: h * 30 + w * 6 + i * 2 + o),
        ("nChw16c", (2, 17, 2, 3), 384, lambda n, c, h, w: n * 192 + c // 16 * 96 + h * 48 + w * 16 + c % 16),
        (
            "BA16a64b4a",
            (70, 65),
            16384,
            lambda a, b: b // 64 * 8192 + a // 64 * 4096 + a % 64 // 4 * 256 + b % 64 * 4 + a % 4,
        ),
        (
            "gOIhw4i16o4i",
            (2, 17, 18, 1, 2),
            4096,
            lambda g, o, i, h, w: (
                (g * 2048 + o // 16 * 1024 + i // 16 * 512 + w * 256)
                + (i % 16 // 4 * 64 + o % 16 * 4 + i % 4)
            ),
        ),
    ],
)
def test_bytes_lie_where_onednn_puts_them(tag, shape, size, offset):
    values = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
    expected = np.zeros(size, np.float32)
    expected[offset(*np.indices(shape))] = values
    assert_same(stored(values, tag), expected)


SPELLINGS = """x=a nc=ab cn=ba tn=ab nt=ba ncw=abc nwc=acb nchw=abcd nhwc=acdb chwn=bcda ncdhw=abcde
ndhwc=acdeb oi=ab io=ba oiw=abc owi=acb wio=cba iwo=bca oihw=abcd hwio=cdba ohwi=acdb ihwo=bcda iohw=bacd
oidhw=abcde dhwio=cdeba odhwi=acdeb goiw=abcd wigo=dcab gowi=abdc goihw=abcde hwigo=decab giohw=acbde
goidhw=abcdef dhwigo=defcab tnc=abc ntc=bac ldnc=abcd ldigo=abcde ldgoi=abdec ldio=abcd ldoi=abdc ldgo=abcd
nCw8c=aBc8b nChw16c=aBcd16b nCdhw4c=aBcde4b NChw16n16c=ABcd16a16b OIhw16i16o=ABcd16b16a Ohwi16o=Acdb16a
OIhw8i16o2i=ABcd8b16a2b gOIhw4i16o4i=aBCde4c16b4c Goihw16g=Abcde16a ldOi32o=abDc32d"""


@pytest.mark.parametrize(("spelling", "tag"), [pair.split("=") for pair in SPELLINGS.split()])
def test_domain_spellings(spelling, tag):
    shape = (40,) * len({letter for letter in tag.lower() if letter.isalpha()})
    assert MemoryDesc(shape, "f32", spelling) == MemoryDesc(shape, "f32", tag)
    assert MemoryDesc(shape, "f32", spelling).layout == tag


@pytest.mark.parametrize(
    "tag", ["aa", "ac", "aB", "ab4b", "aB0b", "aB4", "aB4c", "aB4B", "a b", "abc", "", "ab\n", 7]
)
def test_malformed_tags_are_refused(tag):
    with pytest.raises(tw.InvalidArguments, match="layout"):
        MemoryDesc((4, 4), "f32", tag)


@pytest.mark.parametrize(
    ("spec", "name", "nbytes"),
    [
        ("u8", "u8", 3),
        ("float32", "f32", 12),
        (np.int16, "s16", 6),
        (np.dtype("u8"), "u64", 24),
        (ml_dtypes.bfloat16, "bf16", 6),
        (ml_dtypes.float8_e4m3fn, "f8_e4m3", 3),
        (ml_dtypes.int4, "s4", 2),
        (bool, "bool", 3),
    ],
)
def test_type_spellings(spec, name, nbytes):
    desc = MemoryDesc((3,), spec)
    assert (desc.dtype, desc.nbytes) == (name, nbytes)


def test_strides_and_offsets_count_elements():
    assert MemoryDesc((2, 3, 4, 5), "f32", "nhwc").strides == (60, 1, 15, 3)
    assert MemoryDesc((2, 3), "f32", strides=(10, 2), offset=1).nbytes == 64
    assert MemoryDesc((9, 3), "f32", strides=(0, 1)).nbytes == 12
    backwards = MemoryDesc((2, 3), "f32", strides=(3, -1))
    assert (backwards.offset, backwards.nbytes) == (2, 24)
    with pytest.raises(tw.InvalidArguments, match="before the buffer"):
        MemoryDesc((2, 3), "f32", strides=(3, -1), offset=1)


def test_equality_is_of_the_function_from_index_to_offset():
    assert len({MemoryDesc((2, 1, 4, 5), "f32", tag) for tag in ("nchw", "nhwc", None)}) == 1
    assert MemoryDesc((2, 3), "f32", "ba") == MemoryDesc([2, 3], np.float32, strides=(1, 2))
    different = [MemoryDesc((2, 3), "f32", tag) for tag in ("ab", "ba", "aB2b", "any")]
    different += [MemoryDesc((2, 3), "s32"), MemoryDesc((3, 2), "f32"), MemoryDesc((2, 3), "f32", offset=1)]
    assert all(a != b for a, b in itertools.combinations(different, 2))


def test_views():
    whole = MemoryDesc((4, 40, 3), "f32", "aBc16b")
    assert whole.view((2, 24, 3), (1, 16, 0)).offset == 144 + 48
    assert MemoryDesc((4, 6), "u8").view((2, 3), (1, 2)).view((1, 1), (1, 1)).offset == 15
    for shape, offsets, cause in [
        ((1, 16, 3), (0, 8, 0), "cut the blocks"),
        ((1, 8, 3), (0, 0, 0), "cut the blocks"),
        ((5, 40, 3), (0, 0, 0), "outside"),
        ((1, 40, 3), (-1, 0, 0), "outside"),
        ((1, 40), (0, 0), "3 extents"),
    ]:
        with pytest.raises(tw.InvalidArguments, match=cause):
            whole.view(shape, offsets)


def test_limits():
    assert MemoryDesc((2,) * 12, "u8", "lkjihgfedcba").strides[-1] == 2048
    assert MemoryDesc((2**63 - 1,), "u8").nbytes == 2**63 - 1
    with pytest.raises(tw.InvalidArguments, match="limit of 12"):
        MemoryDesc((1,) * 13, "u8")
    for shape, dtype, strides in [((2**63,), "u8", None), ((2**61,), "f32", None), ((3,), "u8", (2**62,))]:
        with pytest.raises(tw.InvalidArguments, match="63 bits"):
            MemoryDesc(shape, dtype, strides=strides)


@st.composite
def descriptors(draw):
    shape = draw(st.lists(st.integers(0, 6), max_size=3))
    letters = draw(st.permutations("abc"[: len(shape)]))
    blocks = (
        draw(st.lists(st.tuples(st.integers(1, 4), st.sampled_from(letters)), max_size=2)) if shape else []
    )
    tag = "".join(x.upper() if x in {letter for _, letter in blocks} else x for x in letters)
    tag += "".join(f"{size}{letter}" for size, letter in blocks)
    strides = draw(st.none() | st.tuples(*[st.integers(-40, 40)] * len(shape)))
    desc = MemoryDesc(shape, draw(st.sampled_from(list(BITS))), tag, strides=strides)
    if not blocks and draw(st.booleans()):
        starts = [draw(st.integers(0, extent)) for extent in shape]
        desc = desc.view([draw(st.integers(0, n - at)) for n, at in zip(shape, starts, strict=True)], starts)
    return desc, [(size, "abc".index(letter)) for size, letter in blocks]


@settings(max_examples=budget(tw.engine(), 400))
@given(descriptors())
def test_every_element_lies_inside_nbytes(case):
    desc, blocks = case
    offsets = []
    for index in map(list, np.ndindex(desc.padded_shape)):
        offset, step = desc.offset, 1
        for size, dim in reversed(blocks):
            index[dim], digit = divmod(index[dim], size)
            offset, step = offset + digit * step, step * size
        offsets.append(offset + sum(i * stride for i, stride in zip(index, desc.strides, strict=True)))
    assert min(offsets, default=0) >= 0
    assert desc.nbytes == math.ceil((max(offsets, default=-1) + 1) * BITS[desc.dtype] / 8)


@settings(max_examples=budget(tw.engine(), 400))
@given(descriptors())
def test_descriptors_survive_repr_and_pickle(case):
    desc, _ = case
    for again in (evaluated(desc), pickle.loads(pickle.dumps(desc)), copy.deepcopy(desc)):
        assert (again, hash(again), again.nbytes) == (desc, hash(desc), desc.nbytes)


NUMBERS = st.integers(-3, 9) | st.integers() | st.sampled_from([2**31, 2**61, 2**62, 2**63]) | st.floats()
JUNK = st.none() | NUMBERS | st.text(max_size=3) | st.lists(NUMBERS | st.none(), max_size=14)
TAGS = st.text("abcdABCnhwoi0146", max_size=10) | st.from_regex(
    r"[abAB]{2}([0-9]{1,11}[ab]){0,14}", fullmatch=True
)
PAIRS = st.tuples(NUMBERS, NUMBERS)


def half_the_time(usual, others):
    return st.booleans().flatmap(lambda is_usual: st.just(usual) if is_usual else others)


def test_construction_gives_a_sound_descriptor_or_our_error():
    outcomes = collections.Counter()

    @settings(max_examples=budget(tw.engine(), 1000))
    @given(
        half_the_time((5, 7), PAIRS | JUNK),
        st.sampled_from([*BITS, *BITS, "f", None, 4, np.floating, object, complex]),
        half_the_time(None, st.one_of(st.just("any"), TAGS, st.text(), NUMBERS)),
        half_the_time(None, PAIRS | JUNK),
        half_the_time(None, NUMBERS),
    )
    def construct(shape, dtype, layout, strides, offset):
        try:
            desc = MemoryDesc(shape, dtype, layout, strides=strides, offset=offset)
        except tw.InvalidArguments:
            assert not (shape == (5, 7) and dtype in BITS and layout is strides is offset is None)
            outcomes["refused"] += 1
            return
        outcomes["accepted"] += 1
        assert 0 <= desc.nbytes < 2**63
        assert evaluated(desc) == desc

    construct()
    assert outcomes["accepted"] >= 30 and outcomes["refused"] >= 30


def is_a_matrix_tag(tag):
    """Each of two letters stands once, as a capital if it has blocks. Those follow, each with its size."""
    found = re.fullmatch(r"([abAB]{2})((?:[1-9][0-9]?[ab]){0,4})", tag)
    if not found or sorted(found[1].lower()) != ["a", "b"]:
        return False
    return {letter.lower() for letter in found[1] if letter.isupper()} == set(re.findall("[ab]", found[2]))


def test_a_well_formed_tag_is_accepted_and_any_accepted_one_is_dense():
    accepted = []

    @settings(max_examples=budget(tw.engine(), 500))
    @given(TAGS | st.from_regex(r"(aB|Ba|Ab|AB|BA)([1-9][0-9]?[ab]){1,3}", fullmatch=True))
    def construct(tag):
        try:
            desc = MemoryDesc((5, 7), "u8", tag)
        except tw.InvalidArguments:
            assert not is_a_matrix_tag(tag)
            return
        accepted.append(tag)
        assert desc.nbytes == math.prod(desc.padded_shape) >= 35

    construct()
    assert sum(map(is_a_matrix_tag, accepted)) >= 20


MATRIX, ROW = MemoryDesc((4, 6), "f32"), MemoryDesc((6,), "f32")
POST_OPS = [PostOp.eltwise("clip", -math.inf, 6), PostOp.binary("mul", ROW), PostOp.sum(0.5, 1)]
# The frozen pickle below holds these. Never change either; give later values a pickle of their own.
VALUES = [
    MemoryDesc((2, 17, 3, 3), "bf16", "nChw16c"),
    MemoryDesc((2, 3), "s8", strides=(-8, 2), offset=9),
    MemoryDesc((2, 3), "f16", "any"),
    MemoryDesc((8,), "u4").view((3,), (0,)),
    MemoryDesc((2**62,), "f64", strides=(0,)),
    tw.Reorder(
        MATRIX, MemoryDesc((4, 6), "s4", "any"), Attr(dst=Scale(MemoryDesc((2, 2), "f16"), 1, block=(2, 4)))
    ),
    tw.Concat([MATRIX, MATRIX], -1),
    tw.Sum([MATRIX, MATRIX], [2, -0.0], attr=Attr(src=[None, Scale(ROW, axis=1)])),
    tw.Eltwise("silu", MATRIX, alpha=1.5, attr=Attr(post_ops=POST_OPS)),
    tw.EltwiseBackward("tanh", MATRIX, MATRIX, from_dst=True),
    tw.Binary("add", MemoryDesc((6,), "u8"), 200, overflow="wrap"),
    tw.Select(MemoryDesc((4, 1), "bool"), MATRIX, math.nan),
    Attr(src=Scale(0.5, 3)),
]
FROZEN = """
gASVXAUAAAAAAABdlCiMCHRpbGV3aXNllIwKTWVtb3J5RGVzY5STlCmBlCgoSwJLEUsDSwN0lIwEYmYxNpSMB2FCY2QxNmKUKE0gAUuQSzBL
EHSUSwCJdJRiaAMpgZQoSwJLA4aUjAJzOJSMAmFilEr4////SwKGlEsJiXSUYmgDKYGUKEsCSwOGlIwDZjE2lIwDYW55lE5LAIl0lGJoAymB
lChLA4WUjAJ1NJSMAWGUSwGFlEsAiHSUYmgDKYGUKIoIAAAAAAAAAECFlIwDZjY0lGgYSwCFlEsAiXSUYmgBjAdSZW9yZGVylJOUKYGUfZQo
jANzcmOUaAMpgZQoSwRLBoaUjANmMzKUjAJhYpRLBksBhpRLAIl0lGKMA2RzdJRoAymBlChLBEsGhpSMAnM0lIwCYWKUSwZLAYaUSwCJdJRi
jARhdHRylGgBjARBdHRylJOUKYGUfZQoaCQpaCtoAYwFU2NhbGWUk5QpgZR9lCiMBXZhbHVllGgDKYGUKEsCSwKGlIwDZjE2lIwCYWKUSwJL
AYaUSwCJdJRijAp6ZXJvX3BvaW50lEsBjARheGlzlE6MBWJsb2NrlEsCSwSGlHVijAhwb3N0X29wc5QpdWJ1YmgBjAZDb25jYXSUk5QpgZR9
lCiMBHNyY3OUaCVoJYaUaENLAWgraAMpgZQoSwRLDIaUjANmMzKUjAJhYpRLDEsBhpRLAIl0lGJoMk51YmgBjANTdW2Uk5QpgZR9lChoS2gl
aCWGlIwGc2NhbGVzlEsCR4AAAAAAAAAAhpRoK2gDKYGUKEsESwaGlIwDZjMylIwCYWKUSwZLAYaUSwCJdJRiaDJoNCmBlH2UKGgkTmg4KYGU
fZQoaDtoAymBlChLBoWUjANmMzKUaBhLAYWUSwCJdJRiaEJOaENLAWhETnVihpRoK05oRil1YnViaAGMB0VsdHdpc2WUk5QpgZR9lCiMBG5h
bWWUjAVzd2lzaJRoJGglaCtoAymBlChLBEsGhpSMA2YzMpSMAmFilEsGSwGGlEsAiXSUYowFYWxwaGGURz/4AAAAAAAAjARiZXRhlE5oMmg0
KYGUfZQoaCQpaCtOaEZoAYwGUG9zdE9wlJOUKYGUfZQojARraW5klIwHZWx0d2lzZZRobowEY2xpcJSMBXRlcm1zlEf/8AAAAAAAAEsGhpR1
Ymh7KYGUfZQoaH6MBmJpbmFyeZRobowDbXVslGiBaGSFlHViaHspgZR9lChofowDc3VtlGhujACUaIFHP+AAAAAAAABLAYaUdWKHlHVidWJo
AYwPRWx0d2lzZUJhY2t3YXJklJOUKYGUfZQoaG6MBHRhbmiUjAhkaWZmX2RzdJRoJYwEZGF0YZRoJWgraAMpgZQoSwRLBoaUjANmMzKUjAJh
YpRLBksBhpRLAIl0lGJodk5od05oMk6MCGZyb21fZHN0lIh1YmgBjAZCaW5hcnmUk5QpgZR9lChobowDYWRklIwBYZRoAymBlChLBoWUjAJ1
OJRoGEsBhZRLAIl0lGKMAWKUS8hoK2gDKYGUKEsGhZSMAnU4lGgYSwGFlEsAiXSUYmgyTowIb3ZlcmZsb3eUjAR3cmFwlHViaAGMBlNlbGVj
dJSTlCmBlH2UKIwJY29uZGl0aW9ulGgDKYGUKEsESwGGlIwEYm9vbJSMAmFilEsBSwGGlEsAiXSUYmihaCVop0d/+AAAAAAAAGgraAMpgZQo
SwRLBoaUjANmMzKUjAJhYpRLBksBhpRLAIl0lGJoMk51Ymg0KYGUfZQoaCRoOCmBlH2UKGg7Rz/gAAAAAAAAaEJLA2hDTmhETnVihZRoK05o
Ril1YmUu
"""


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_are_immutable_and_survive_repr_and_pickle(value):
    pickles = [pickle.dumps(value, protocol) for protocol in range(pickle.HIGHEST_PROTOCOL + 1)]
    for again in (evaluated(value), copy.copy(value), *map(pickle.loads, pickles)):
        assert (again, hash(again)) == (value, hash(value))
    with pytest.raises(AttributeError):
        value.dst = None
    with pytest.raises(AttributeError):
        del value.dst


def test_the_pickle_of_the_first_release_opens():
    assert pickle.loads(base64.b64decode(FROZEN)) == VALUES


def test_pickles_refer_only_to_public_names():
    names = {
        name for opcode, name, _ in pickletools.genops(pickle.dumps(VALUES, 3)) if opcode.name == "GLOBAL"
    }
    assert names
    assert names <= {f"tilewise {name}" for name in tw.__all__}


def test_operations_that_give_different_results_are_unequal():
    whole = MemoryDesc((4,), "s32")
    assert tw.Binary("div", whole, 2, whole) != tw.Binary("div", whole, 2.0, whole)
    assert tw.Binary("div", ROW, 0.0) != tw.Binary("div", ROW, -0.0)
    assert tw.Eltwise("sigmoid", ROW, attr=Attr(src=None)) == tw.Eltwise("logistic", ROW, ROW)


def test_the_library_chooses_an_open_destination():
    nhwc = MemoryDesc((2, 3, 4, 5), "f16", "nhwc")
    assert tw.Eltwise("relu", nhwc).dst == nhwc
    assert tw.Reorder(nhwc).dst == MemoryDesc(nhwc.shape, "f16")
    op = tw.Sum([nhwc, nhwc], None, MemoryDesc(nhwc.shape, "f32", "any"))
    assert op.dst == MemoryDesc(nhwc.shape, "f32", "nhwc")
    assert dataclasses.replace(op, dst=None).dst == nhwc


@pytest.mark.parametrize("layout", ["ab", "aB4b"])
def test_host_memory_pickles(layout):
    values = sample((5, 6))
    whole = tw.reorder(values, out=CPU.create_memory(MemoryDesc((5, 6), "f32", layout)))
    again = pickle.loads(pickle.dumps(whole.view((2, 6), (3, 0))))
    tw.binary("add", again, 1.0, out=again)
    assert again.engine is CPU
    assert again.handle.ctypes.data % 64 == 0
    assert_same(again, values[3:] + 1)
    assert_same(whole, values)
    assert pickle.loads(pickle.dumps(CPU.create_memory(ROW, None))).handle is None


@tw.fuse
def shifted(x, by):
    return x * 2 + by


def test_graphs_and_fused_functions_pickle():
    x, graph = sample((4, 6)), tw.Graph(CPU)
    graph.output(graph.input(MATRIX) * 2 + (graph.scalar(0.0) + 1))
    assert_same(pickle.loads(pickle.dumps(graph)).compile().execute(x, 2.0), x * 2 + 3)
    assert_same(pickle.loads(pickle.dumps(graph.compile())).execute(x, 2.0), x * 2 + 3)
    for _ in range(2):
        assert_same(pickle.loads(pickle.dumps(shifted))(x, 3.0), x * 2 + 3)
    assert_same(pickle.loads(pickle.dumps(tw.fuse(np.abs)))(x), abs(x))
