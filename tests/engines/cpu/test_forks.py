"""Forked and spawned children."""

import pytest
from children import python, script
from conftest import need
from programs import PRELUDE, on_linux, run


@on_linux
def test_children_forked_after_use_start_workers_of_their_own():
    code = """
        def generation(depth):
            before = threads()
            work(depth), new_kernel(depth)
            print(len(threads() - before), flush=True)
            if depth < 2:
                in_child(lambda: generation(depth + 1))
            work()

        generation(0)
    """
    assert run(code).split() == ["3"] * 3


@pytest.mark.parametrize(
    ("background", "forks"),
    [
        pytest.param("tw.eltwise('tanh', x, out=x)", 20, id="runs"),
        pytest.param("tw.eltwise('tanh', x[: count % 50_000])", 40, id="plans"),
    ],
)
def test_a_fork_while_another_thread(background, forks):
    code = f"""
        x = np.ones(1 << 22, np.float32)
        work(), tw.eltwise("tanh", x)
        keep_calling(lambda count: {background})
        for turn in range({forks}):
            in_child(lambda: work(turn, 1000))
        print("done")
    """
    assert run(code) == "done"


def test_a_fork_while_another_thread_loads_numba_or_compiles(tmp_path):
    code = """
        keep_calling(new_kernel)
        while "numba" not in sys.modules:
            time.sleep(0.001)
        for turn in range(6):
            in_child(lambda: new_kernel(99 - turn))
            time.sleep(0.02)
        print("done")
    """
    assert run(code, TILEWISE_CACHE_DIR=tmp_path) == "done"


def test_spawned_children(tmp_path):
    code = """
        if __name__ == "__main__":
            import multiprocessing
            from concurrent.futures import ProcessPoolExecutor

            work()
            with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
                print(*pool.map(work, range(4)))
    """
    (tmp_path / "main.py").write_text(script(PRELUDE, code))
    assert python(tmp_path / "main.py") == ("0 1 2 3\n", "")


def test_dataloader_workers_and_the_thread_settings_of_others():
    need("torch")
    code = """
        import numba, torch, warnings

        def settings():
            return torch.get_num_threads(), torch.get_num_interop_threads(), numba.config.NUMBA_NUM_THREADS

        torch.set_num_threads(3)
        before = settings(), dict(os.environ)
        tw.set_num_threads(5)
        work()
        images = torch.randint(256, (8, 256, 256, 3), dtype=torch.uint8)

        def collate(image):
            return tw.reorder(image.permute(2, 0, 1), dtype="f32")

        warnings.filterwarnings("ignore", "This DataLoader will create")
        options = dict(collate_fn=collate, num_workers=2, multiprocessing_context="fork")
        loader = torch.utils.data.DataLoader(images, batch_size=None, **options)
        for epoch in range(2):
            assert torch.equal(torch.stack(list(loader)), images.permute(0, 3, 1, 2).float())
        assert (settings(), dict(os.environ)) == before
        try:
            numba.threading_layer()
        except ValueError as error:
            print(error)
    """
    assert "not initialized" in run(code)
