"""However the user's package is installed, each side imports its own copy, or the gate refuses."""

import subprocess
import venv
from pathlib import Path

import pytest

from layerbench.harness.errors import UsageError
from layerbench.harness.gate.benchmarks import Benchmarks
from layerbench.harness.gate.proof import evidence, prove
from layerbench.harness.gate.side import Side
from layerbench.harness.gate.trees import Tree, changed_files
from support.repositories import Repository
from support.runs import write

OPS = "def unchanged():\n    pass\nVALUE = {!r}\n"
BENCH = "from mine import ops\nprint(ops.VALUE)"
FINDER = """
import sys
from importlib.util import spec_from_file_location

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "mine":
            return spec_from_file_location(name, {!r})

sys.meta_path.append(Finder)
"""
"""As setuptools installs a package whose folder has another name."""


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """With its environment inside it, as is usual."""
    repository = Repository(tmp_path / "my repo", {".gitignore": ".venv\n*.so\nmade.py\n"})
    venv.create(repository.root / ".venv", symlinks=True)
    repository.packages = next(repository.root.glob(".venv/lib/*/site-packages"))
    monkeypatch.chdir(repository.root)
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    return repository


def change(repository, package, bench=BENCH, is_namespace=False):
    files = {"perf/bench.py": bench, f"{package}/ops.py": OPS.format("old")}
    repository.commit(files | ({} if is_namespace else {f"{package}/__init__.py": ""}))
    repository.write({f"{package}/ops.py": OPS.format("new")})


def run_sides(repository, file="perf/bench.py", borrowed=()):
    """What bench.py prints on each side, the sides, and the files that differ."""
    printed, sides, python = [], [], str(repository.root / ".venv/bin/python")
    for name, commit in (("main", "HEAD"), ("work", None)):
        tree = Tree(repository.root, repository.root.parent / name / "copy/repo", commit)
        for folder in borrowed:
            tree.borrow(folder)
        tree.share()
        sides.append(side := Side(name, tree, Benchmarks(file), python))
        command = [python, "perf/bench.py"]
        finished = subprocess.run(command, cwd=tree.path, env=side._environment(), capture_output=True, text=True)
        printed.append(finished.stdout.strip() or finished.stderr.splitlines()[-1])
    return printed, sides, changed_files(*(side.tree for side in sides))


def install(repository, how, package):
    folder = repository.root / package
    if how == "path":
        write(repository.packages, "mine.pth", str(folder.parent))
    elif how == "finder":
        write(repository.packages, "finder.py", FINDER.format(str(folder / "__init__.py")))
        write(repository.packages, "mine.pth", "import finder")
    elif how == "copy":
        for path in folder.iterdir():
            write(repository.packages, f"mine/{path.name}", path.read_text().replace("new", "installed"))


@pytest.mark.parametrize(
    ("package", "how", "is_namespace"),
    [
        ("mine", None, False),
        ("src/mine", None, False),
        ("perf/mine", None, False),
        ("lib/python/mine", "path", False),
        ("lib/python/mine", "path", True),
        ("another name", "finder", False),
        ("src/mine", "copy", False),
        ("src/mine", "copy", True),
    ],
)
def test_each_side_imports_its_own_copy(repository, package, how, is_namespace):
    change(repository, package, is_namespace=is_namespace)
    install(repository, how, package)
    printed, sides, changed = run_sides(repository)
    assert printed == ["old", "new"]
    assert f"Changed: {package}/ops.py." in prove(sides, changed)[0]
    before, after = evidence(sides).values()
    assert {name for name in after if before[name] != after[name]} == {f"{package}/ops.py"}
    assert not list((repository.root / package).rglob("*.pyc"))


def test_a_path_that_the_file_adds_for_itself_leads_to_the_copy(repository):
    change(repository, "lib/mine", f"import sys\nsys.path.insert(0, {str(repository.root / 'lib')!r})\n{BENCH}")
    assert run_sides(repository)[0] == ["old", "new"]


def test_a_module_that_only_the_working_tree_has_is_not_found_on_the_base(repository):
    repository.commit({"perf/bench.py": BENCH})
    repository.write({"lib/ops.py": OPS.format("new"), "lib/__init__.py": ""})
    install(repository, "finder", "lib")
    assert run_sides(repository)[0] == ["ModuleNotFoundError: No module named 'mine'", "new"]


@pytest.mark.parametrize("value", ["old", "new"])
@pytest.mark.parametrize("old", ["old/ops.py", "perf/kernels.py"])
def test_a_moved_or_renamed_module_that_the_base_borrows_is_refused_if_it_changed(repository, old, value):
    repository.commit({old: OPS.format("old"), "old/stub.py": "def unchanged():"})
    repository.write({"old/stub.py": None})
    bench = "import os, sys\nsys.path.insert(0, os.path.abspath('perf'))\nimport ops\nprint(ops.VALUE)"
    repository.write({old: None, "perf/ops.py": OPS.format(value), "perf/bench.py": bench})
    _, sides, changed = run_sides(repository, borrowed=[repository.root / "perf"])
    if value == "old":
        assert "taken from the working tree for both: perf/bench.py, perf/ops.py" in prove(sides, changed)[1]
    else:
        with pytest.raises(UsageError, match=f"{old} has moved to perf/ops.py and changed"):
            prove(sides, changed)


@pytest.mark.parametrize("is_namespace", [False, True])
def test_an_installed_copy_that_cannot_be_replaced_is_refused(repository, is_namespace):
    change(repository, "lib/mine", is_namespace=is_namespace)
    install(repository, "copy", "lib/mine")
    printed, sides, changed = run_sides(repository)
    assert printed == ["installed", "installed"]
    with pytest.raises(UsageError, match=r"lib/mine/ops.py has changed, but main imported .*site-packages/mine/ops.py"):
        prove(sides, changed)


@pytest.mark.parametrize("name", ["tiles.json", "README.md"])
def test_an_installed_copy_is_refused_for_a_change_to_its_data_but_not_to_its_docs(repository, name):
    files = {"lib/mine/__init__.py": "", "lib/mine/ops.py": OPS.format("old"), f"lib/mine/{name}": "16"}
    repository.commit(files | {"perf/bench.py": BENCH})
    install(repository, "copy", "lib/mine")
    repository.write({f"lib/mine/{name}": "32"})
    _, sides, changed = run_sides(repository)
    if name == "README.md":
        assert "None of them has changed" in prove(sides, changed)[0]
    else:
        with pytest.raises(UsageError, match=r"lib/mine/tiles\.json has changed, but main imported"):
            prove(sides, changed)


def test_an_unused_module_of_a_namespace_package_may_change_though_it_is_installed_too(repository):
    repository.write({"src/mine/unused.py": OPS.format("old")})
    change(repository, "src/mine", is_namespace=True)
    install(repository, "copy", "src/mine")
    repository.write({"src/mine/unused.py": OPS.format("new")})
    assert "Changed: src/mine/ops.py." in prove(*run_sides(repository)[1:])[0]


def test_a_library_is_not_taken_for_a_changed_folder_of_the_same_name(repository):
    change(repository, "examples/mine")
    write(repository.packages, "mine/ops.py", "VALUE = 'theirs'")
    write(repository.packages, "mine/__init__.py", "")
    printed, sides, changed = run_sides(repository)
    assert printed == ["theirs", "theirs"] and "None of them has changed" in prove(sides, changed)[0]


def test_a_file_that_is_loaded_by_its_absolute_path_is_refused(repository):
    path = str(Path("mine/ops.py").absolute())
    load = f"from importlib.machinery import SourceFileLoader as L\nops = L('ops', {path!r})"
    change(repository, "mine", f"{load}.load_module()\nprint(ops.VALUE)")
    printed, sides, changed = run_sides(repository)
    assert printed == ["new", "new"]
    with pytest.raises(UsageError, match="by its absolute path"):
        prove(sides, changed)


def test_ignored_code_is_named_and_an_extension_whose_source_changed_is_refused(repository):
    change(repository, "mine", "import importlib.util, mine.made\nprint(importlib.util.find_spec('mine.fast').name)")
    repository.write({"mine/made.py": "", "mine/fast.so": ""})
    printed, sides, changed = run_sides(repository)
    assert printed == ["mine.fast", "mine.fast"]
    assert "Ignored by git, and so the same on both sides: mine/fast.so, mine/made.py." in prove(sides, changed)
    with pytest.raises(UsageError, match=r"csrc/fast.cu changed, but .* mine/fast.so\. .* --build"):
        prove(sides, {"csrc/fast.cu"})


def test_benchmarks_that_use_nothing_of_the_repository_are_refused_unless_the_interpreters_differ(repository):
    change(repository, "mine", "print(1)")
    _, sides, changed = run_sides(repository, file="")
    with pytest.raises(UsageError, match="Both sides ran the same files"):
        prove(sides, changed)
    sides[0].python = "another"
    assert prove(sides, changed) == []
