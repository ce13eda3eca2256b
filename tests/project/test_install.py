"""Installed outside the checkout, the package works the same."""

import shutil
import subprocess
import sys

import pytest

from tests.support.basics import ROOT, program, run_python


def check(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_profiles_and_writes_a_page(route, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "greenprof", source / "greenprof")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        check(sys.executable, "-m", "build", "--no-isolation", source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            check(*git, *step, cwd=source)
        requirement = f"git+{source.as_uri()}"
    check(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    script = f"""
        import sys
        sys.path.insert(0, {str(site)!r})
        import greenprof as gp
        with gp.profile() as run:
            pass
        print(gp.__file__.startswith(sys.path[0]), "vegaEmbed(holder" in run.to_html())
    """
    assert run_python(script, cwd=tmp_path) == "True True"
