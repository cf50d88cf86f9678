"""What is built from the checkout, and what make would install."""

import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.xdist_group("packaging")

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/layerbench"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SHIPPED = {".py", ".typed", ".yaml", ".cu", ".cuh", ".html", ".jinja", ".j2", ".css", ".js"}


def build(folder, *options):
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, *options, ROOT]
    subprocess.run(command, check=True, cwd=folder)
    (path,) = folder.glob("*.whl")
    return path


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return sorted(archive.namelist())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(tmp_path_factory.mktemp("wheel"), "--wheel")


def test_the_wheel_installs_nothing_beside_layerbench(wheel):
    tops = {name.partition("/")[0] for name in contents(wheel)}
    assert tops == {"layerbench", f"layerbench-{PROJECT['version']}.dist-info"}


def test_the_wheel_holds_every_module_config_kernel_and_template_once(wheel):
    # Through the links, so that a package that is linked but not listed in pyproject.toml is missed here.
    files = [file for entry in PACKAGE.iterdir() for file in (entry.rglob("*") if entry.is_dir() else [entry])]
    expected = {str(file.relative_to(PACKAGE.parent)) for file in files if file.suffix in SHIPPED}
    names = contents(wheel)
    assert expected <= set(names) and len(names) == len(set(names))
    assert {".yaml", ".cu", ".typed"} <= {Path(name).suffix for name in names}
    assert not any(name.endswith(".pyc") for name in names)


def test_a_wheel_built_from_the_sdist_holds_the_same(wheel, tmp_path):
    assert contents(build(tmp_path)) == contents(wheel)


def test_the_wheel_finds_its_configs_outside_the_checkout(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "a site")
    script = "from layerbench.harness import expand; print(expand.__file__); assert expand.expand([]).cases"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "a site", text=True)
    assert Path(output.strip()).is_relative_to(tmp_path)


@pytest.mark.parametrize(
    ("major", "extras"), [(12, ["cuda12", "torch-cuda12"]), (13, ["cuda13", "cuda13-minimal", "torch"])]
)
def test_the_constraints_pin_every_requirement_for_one_cuda_and_name_no_index(major, extras):
    lines = (ROOT / f"constraints/cuda{major}.txt").read_text().splitlines()
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", line) for line in lines)
    pins = dict(line.split("==") for line in lines)
    assert not [name for name in pins if re.search(rf"cu(da)?(?!{major})1\d", name)]
    optional = [text for extra in ("dev", *extras) for text in PROJECT["optional-dependencies"][extra]]
    for requirement in map(Requirement, PROJECT["dependencies"] + optional):
        pin = pins.get(canonicalize_name(requirement.name))
        assert pin and pin in requirement.specifier, f"{requirement} is not pinned. Run make constraints."


def dry_run(venv, *arguments, holds=None):
    if holds:
        (venv / f"lib/python3.11/site-packages/nvidia_cudnn_cu{holds}-9.0.dist-info").mkdir(parents=True)
    command = ["make", "--dry-run", f"VENV={venv}", *arguments]
    # Bare, since `make test CUDA=13` passes its variables down.
    environment = {"PATH": os.environ["PATH"], "CUDA": "/usr/local/cuda"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "holds", "install"),
    [
        ("report DRIVER=", None, "cuda13.txt --editable ."),
        ("test DRIVER=", None, 'cuda13.txt --editable ."[dev,cuda13-minimal,torch]"'),
        ("report DRIVER=yes", None, 'cuda12.txt --editable ."[cuda12,torch-cuda12]"'),
        ("test DRIVER=yes", None, 'cuda12.txt --editable ."[dev,cuda12,torch-cuda12]"'),
        ("CUDA=13 DRIVER=yes", None, 'cuda13.txt --editable ."[cuda13,torch]"'),
        ("report DRIVER=yes", 13, 'cuda13.txt --editable ."[cuda13,torch]"'),
        ("report DRIVER=", 13, "cuda13.txt --editable ."),
        ("test DRIVER=", 12, 'cuda12.txt --editable ."[dev,cuda12,torch-cuda12]"'),
    ],
)
def test_make_installs_what_fits_the_driver_and_the_environment(tmp_path, arguments, holds, install):
    assert f"constraints/{install}\n" in dry_run(tmp_path, *arguments.split(), holds=holds).stdout


@pytest.mark.parametrize(("cuda", "message"), [("12", "cannot also hold CUDA 12"), ("11", "CUDA=11 is not known")])
def test_make_refuses_a_second_or_unknown_cuda(tmp_path, cuda, message):
    finished = dry_run(tmp_path, f"CUDA={cuda}", holds=13)
    assert finished.returncode and message in finished.stderr and "pip install" not in finished.stdout
