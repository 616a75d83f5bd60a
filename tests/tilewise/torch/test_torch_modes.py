"""The modes and the options of `torch.compile`, and the CUDA graphs that some of them ask for."""

import pytest
from conftest import need

import tilewise as tw

torch = need("torch")

from compiling import compiled  # noqa: E402


@pytest.fixture
def replays(monkeypatch):
    """Grows by one each time that a CUDA graph is replayed."""
    if not torch.cuda.is_available():
        pytest.skip("there is no cuda device")
    noted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: noted.append(0) or replay(graph))
    yield noted
    torch.compiler.reset()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_every_mode_gives_eagers_values_and_gradients(device, mode):
    def function(x):
        return (x.sin() * 2).softmax(-1)[:, 0].sum()

    fast = compiled(function, mode=mode)
    for needs_gradient in (False, False, False, True, True, True):
        x = torch.randn(5, 9, device=device, requires_grad=needs_gradient)
        torch.testing.assert_close(fast(x), function(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (fast, function)))


@pytest.mark.parametrize("settings", [{"mode": "quickest"}, {"options": {"quickest": True}}])
def test_an_unknown_mode_or_option_is_named(settings):
    with pytest.raises(Exception, match=r"unknown (mode|option) 'quickest'"):
        compiled(lambda x: x + 1, **settings)(torch.ones(3))


@pytest.mark.parametrize("settings", [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}])
def test_a_replay_reads_new_inputs_weights_and_sizes(replays, settings):
    layers = torch.nn.LayerNorm(24), torch.nn.Linear(24, 37), torch.nn.GELU(), torch.nn.LogSoftmax(0)
    model = torch.nn.Sequential(*layers).cuda()
    fast = compiled(model, **settings)
    with torch.no_grad():
        for rows in (5, 5, 5, 5, 3000, 3000, 3000, 7, 7, 7, 3000, 7):
            x = torch.randn(rows, 24, device="cuda")
            model[1].weight.normal_()
            torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert len(replays) >= 6


def test_a_training_step_is_replayed_with_new_weights_and_new_bits(replays):
    layers = torch.nn.Embedding(50, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 37), torch.nn.GELU()
    model = torch.nn.Sequential(*layers).cuda()

    def forward(tokens):
        return model(tokens).square().mean(), torch.nn.functional.dropout(tokens.float() + 1) > 0

    fast, masks = compiled(forward, mode="reduce-overhead"), set()
    for _ in range(6):
        tokens = torch.randint(50, (99,), device="cuda")
        loss, mask = fast(tokens)
        masks.add(tuple(mask.tolist()))
        found, expected = (
            torch.autograd.grad(x, list(model.parameters())) for x in (loss, forward(tokens)[0])
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        model[2].weight.data.normal_()
        del loss, mask, found
    assert len(replays) >= 8 and len(masks) == 6


@pytest.mark.parametrize(("is_marked", "offset"), [(True, 0), (True, 1), (False, 0)])
def test_no_write_is_lost(replays, is_marked, offset):
    def step(cache, at, x):
        cache.index_copy_(0, at, x * 2)
        return cache.sum(0)

    cache = torch.zeros(offset + 48, device="cuda")[offset:].view(6, 8)
    if is_marked:
        torch._dynamo.mark_static_address(cache)
    expected, fast = torch.zeros(6, 8, device="cuda"), compiled(step, mode="reduce-overhead")
    for place in range(6):
        operands = torch.tensor([place], device="cuda"), torch.randn(1, 8, device="cuda")
        torch.testing.assert_close(fast(cache, *operands), step(expected, *operands))
    assert torch.equal(cache, expected) and bool(replays) == (is_marked and not offset)


def test_a_number_that_changes_is_never_replayed_stale(replays):
    settings = {"scale": 0.0}
    scaled = tw.fuse(lambda x: x * settings["scale"])
    captures, takes = (
        torch.compile(f, backend="tilewise", mode="reduce-overhead")
        for f in (lambda x: scaled(x) + 1, lambda x, scale: x * scale + 1)
    )
    x = torch.ones(4, device="cuda")
    for scale in (1.5, 2.5, 3.5, 4.5, 5.5):
        settings["scale"] = scale
        assert captures(x).tolist() == takes(x, scale).tolist() == [scale + 1] * 4


@pytest.mark.models
def test_transformers_generates_with_a_static_cache(replays):
    transformers = need("transformers")
    config = transformers.LlamaConfig(
        vocab_size=211, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
    )
    torch.manual_seed(0)
    model, prompt = transformers.LlamaForCausalLM(config).cuda().eval(), torch.randint(211, (2, 7)).cuda()
    settings = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(prompt, **settings)
    compile_config = transformers.CompileConfig(backend="tilewise")
    for _ in range(2):
        found = model.generate(
            prompt, cache_implementation="static", compile_config=compile_config, **settings
        )
        assert torch.equal(found, expected)
    assert len(replays) >= 12


def test_a_graph_on_the_cpu_or_with_a_custom_operation_is_not_recorded():
    from torch.fx.experimental.proxy_tensor import make_fx

    from tilewise.torch import cuda_graphs

    def device_for(function, device):
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(4, 6, device=device)
        return cuda_graphs.device_to_record_on(make_fx(function, tracing_mode="fake")(x))

    assert device_for(lambda x: x.sin(), "cuda:0") == torch.device("cuda:0")
    assert device_for(lambda x: x.sin(), "cpu") is None
    assert device_for(lambda x: tw.eltwise("relu", x), "cuda:0") is None
