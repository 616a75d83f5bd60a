"""What is installed, and what imports what."""

import ast
import collections
import graphlib
import importlib.util
import re
import shutil
import subprocess
import zipfile

import pytest
from children import ROOT, python, script
from conftest import need

import tilewise as tw

LAYERS = ["memory", "primitives", "engines", "tilewise"]
# Each module's file in the checkout, by its path once installed.
MODULES = {
    path.relative_to(ROOT).as_posix(): path
    for folder in LAYERS
    for path in (ROOT / folder).rglob("*.py")
    if path.resolve().is_relative_to((ROOT / folder).resolve())  # not through a link
}
MODULES = {f"tilewise/{name.removeprefix('tilewise/')}": path for name, path in MODULES.items()}


def imports(name):
    """The full name of everything that a module imports, at any depth."""
    package = name.rpartition("/")[0].replace("/", ".")
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project, so that building leaves nothing in the checkout."""
    need("build")
    copy = tmp_path_factory.mktemp("source")
    for folder in LAYERS:
        shutil.copytree(ROOT / folder, copy / folder, True, shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of the source distribution."""
    folder = tmp_path_factory.mktemp("dist")
    python("-m", "build", "--no-isolation", "--outdir", folder, source, PYTHONPATH="")
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("there is no git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=0"]
    for command in ("init -q", "add .", "commit -q -m test"):
        subprocess.run([*git, *command.split()], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def without_links(git_url, tmp_path_factory):
    """A checkout as git makes it on Windows, where a link is a file that names its target."""
    folder = tmp_path_factory.mktemp("checkout")
    subprocess.run(
        ["git", "clone", "-qc", "core.symlinks=false", git_url.removeprefix("git+"), folder], check=True
    )
    assert (folder / "tilewise" / "engines").is_file()
    return folder


def test_the_wheel_holds_every_module_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {*MODULES, "tilewise/py.typed"}


@pytest.mark.parametrize("origin", ["wheel", "git_url", "without_links"])
def test_an_install_runs_beside_modules_with_the_names_of_ours(origin, request, tmp_path):
    site = tmp_path / "site"
    options = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site
    python("-m", "pip", "install", *options, request.getfixturevalue(origin), PYTHONPATH="")
    for layer in LAYERS[:-1]:
        (tmp_path / f"{layer}.py").write_text("MINE = True")
    code = """
        import memory, sys, numpy as np, tilewise as tw
        print(memory.MINE, tw.eltwise("relu", np.array([-1.0, 2.0])))
        print(*(module.__file__ for name, module in sys.modules.items() if "tilewise." in name), sep="\\n")
    """
    result, *files = python("-c", script(code), cwd=tmp_path, PYTHONPATH=site)[0].splitlines()
    assert result == "True [0. 2.]"
    assert files and all(file.startswith(str(site)) for file in files)


def test_each_layer_imports_only_those_before_it():
    def level(dotted):
        part = f"{dotted}.".split(".")[1]
        return LAYERS.index(part if part in LAYERS else "tilewise")

    pairs = [(name, other) for name in MODULES for other in imports(name)]
    assert [(name, other) for name, other in pairs if other.split(".")[0] in LAYERS[:-1]] == []
    inner = [(name, other) for name, other in pairs if other.split(".")[0] == "tilewise"]
    assert inner and [pair for pair in inner if level(pair[1]) > level(pair[0].replace("/", "."))] == []


# Within a layer, each of these imports none that comes after it.
FLOORS = {
    "primitives": ["scalar", "graph", "ops", "planning", "descriptors"],
    "engines/cpu": ["kernels", "runtime", "schedule"],
    "engines/gpu": ["kernels", "schedule"],
    "": ["functions", "numpy", "graphs", "fuse", "jit"],
}


@pytest.mark.parametrize("folder", FLOORS)
def test_each_floor_of_a_layer_imports_only_those_below_it(folder):
    prefixes = [f"tilewise/{folder}/{floor}/".replace("//", "/") for floor in FLOORS[folder]]
    for height, prefix in enumerate(prefixes):
        modules = [name for name in MODULES if name.startswith(prefix)]
        above = tuple(each.replace("/", ".") for each in prefixes[height + 1 :])
        upward = [(name, each) for name in modules for each in imports(name) if f"{each}.".startswith(above)]
        assert len(modules) > 1 and upward == []


def classes():
    for name, path in MODULES.items():
        yield from (
            (name, node) for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef)
        )


def test_no_class_name_is_defined_twice():
    counts = collections.Counter(node.name.lstrip("_") for _, node in classes())
    assert len(counts) > 200 and [name for name, count in counts.items() if count > 1] == []


def test_only_ops_makes_the_nodes_of_a_front_end():
    nodes = {"Node"}
    while derived := {c.name for _, c in classes() if nodes & set(map(ast.unparse, c.bases))} - nodes:
        nodes |= derived
    lower = (
        "tilewise/memory/",
        "tilewise/engines/",
        *(f"tilewise/primitives/{x}/" for x in FLOORS["primitives"][:-1]),
    )
    calls = [
        (name, ast.unparse(node.func))
        for name, path in MODULES.items()
        if not name.startswith(lower)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and not ast.unparse(node.func).startswith("ast.")
    ]
    assert {"Roll", "Reduce"} < nodes and len(calls) > 1000
    assert [(name, callee) for name, callee in calls if callee.rpartition(".")[2] in nodes] == []


def test_no_module_imports_in_a_circle():
    """Imports inside functions, and those for the type checker, count too."""
    dotted = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in MODULES}

    def module_of(imported):
        return imported if imported in dotted else imported.rpartition(".")[0]

    graph = {
        module: {module_of(other) for other in imports(name)} & dotted.keys()
        for module, name in dotted.items()
    }
    assert len(graph["tilewise.functions.elementwise"]) > 5
    graphlib.TopologicalSorter(graph).prepare()


def test_one_module_uses_numba_and_one_knows_the_system():
    users = {name for name in MODULES for other in imports(name) if other.startswith("numba")}
    assert users == {"tilewise/engines/cpu/numba_internals.py"}
    posix = re.compile(r"sys\.platform|register_at_fork|getuid|sched_|/proc/|\.so\b")
    assert [name for name, path in MODULES.items() if posix.search(path.read_text())] == [
        "tilewise/memory/system.py"
    ]


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (
            r"torch\.(\w+\.)*_[a-zA-Z]\w*\.|\._schema|_boxed_call|_torchdynamo",
            "memory/adapters/torch_internals.py",
        ),
        (r"pythonapi|py_object|__basicsize__|np\._core", "memory/cpython.py"),
    ],
)
def test_the_private_names_of_another_project_stand_in_one_module(pattern, home):
    assert [name for name, path in MODULES.items() if re.search(pattern, path.read_text())] == [
        f"tilewise/{home}"
    ]


def test_pytorch_has_each_private_name_and_one_that_has_moved_is_named(torch, monkeypatch):
    from tilewise.memory.adapters import torch_internals

    for name in torch_internals.NAMES:
        if name != "current_raw_stream" or torch.cuda.is_available():
            assert getattr(torch_internals, name) is not None
    monkeypatch.setitem(torch_internals.NAMES, "moved", "torch._C.moved")
    with pytest.raises(tw.Unimplemented, match=rf"{re.escape(torch.__version__)}.*tested with 2\.11"):
        _ = torch_internals.moved


def test_an_array_layout_that_has_changed_is_named():
    code = """
        import numpy as np
        np.empty = lambda shape: np.broadcast_to(0.0, shape)  # whose flags are not those of a new array
        import tilewise
    """
    _, error = python("-c", script(code), status=1)
    assert "cannot read the arrays of NumPy 2." in error and "tested with CPython 3.11" in error


def test_a_numba_whose_internals_have_moved_is_named(tmp_path):
    code = """
        import numba.core.codegen, numpy as np, tilewise as tw
        del numba.core.codegen.JITCPUCodegen
        try:
            tw.eltwise("relu", np.ones(3))
        except tw.DeviceError as error:
            print(numba.__version__, error)
    """
    version, message = python("-c", script(code), TILEWISE_CACHE_DIR=tmp_path)[0].split(" ", 1)
    assert f"(numba {version}, llvmlite " in message and "tested with numba 0.62" in message


def test_importing_loads_no_framework_device_library_or_compiler():
    loaded = python("-c", "import sys, tilewise; print(*sys.modules)")[0].split()
    heavy = {"torch", "jax", "cupy", "cuda", "numba", "numba_cuda", "llvmlite", "pyopencl"}
    assert "tilewise" in loaded and [name for name in loaded if name.split(".")[0] in heavy] == []
