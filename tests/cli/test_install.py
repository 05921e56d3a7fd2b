"""Installs the project as users do, with no network, and runs it from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions, version
from pathlib import Path

import pytest

from tests.program.devices.graphs import add_sub

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", *arguments, *OFFLINE)


@pytest.fixture
def checkout(tmp_path):
    """A copy, since building leaves files behind."""
    # `find_spec("pip")` would make a later `import setuptools` in this process fail.
    if not any(distributions(name="pip")) or int(version("setuptools").partition(".")[0]) <= 70:
        pytest.skip("needs pip, and a setuptools that builds wheels by itself")
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "venv")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=unwanted)


def check_installation(requirement, folder, device):
    site = folder / "site"
    pip("install", "--no-compile", "--target", site, requirement)
    shutil.rmtree(folder / "checkout")
    add_sub().save(folder / "model.json")
    options = {"cwd": folder, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert call(sys.executable, "-c", "import tritonexec; print(tritonexec.__file__)", **options).startswith(
        str(site)
    )
    printed = call(site / "bin/tritonexec", "run", "model.json", "--device", device, "--json", **options)
    assert [each["shape"] for each in json.loads(printed)["outputs"]] == [[4], [2, 2]]


def test_the_wheel_holds_the_whole_package_and_nothing_else(checkout, tmp_path, device):
    package = {
        str(path.relative_to(checkout)) for path in (checkout / "tritonexec").rglob("*") if path.is_file()
    }
    pip("wheel", "--wheel-dir", tmp_path / "wheels", checkout)
    (wheel,) = (tmp_path / "wheels").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == package
    assert "tritonexec/py.typed" in package
    check_installation(wheel, tmp_path, device)


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_it_installs_from_a_git_url(checkout, tmp_path, device):
    git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy the checkout"]):
        call(*git, *step)
    check_installation(f"git+{checkout.as_uri()}", tmp_path, device)
