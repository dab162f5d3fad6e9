"""A throw-away checkout, as it is after `make install`."""

import shutil
import sysconfig
import venv

from docs.pages import ROOT

_FOLDERS = ("adapters", "benchmarks", "docs", "examples", "tests")
_FILES = ("CMakeLists.txt", "LICENSE", "Makefile", "README.md", "pyproject.toml")
_SCRIPTS = {
    "jupyter": "jupyter_core.command import main",
    "lorakit": "lorakit.cli.main import main",
    "pip": "pip._internal.cli.main import main",
    "pytest": "pytest import main",
}


def make_checkout(folder):
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, folder / name)
    for name in _FILES:
        shutil.copy(ROOT / name, folder)
    (folder / "lorakit").symlink_to(ROOT / "lorakit")
    _make_environment(folder / ".venv")
    return folder


def _make_environment(folder):
    """It sees the packages of this one, and keeps to itself whatever a page installs."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    for name, entry in _SCRIPTS.items():
        script = folder / "bin" / name
        script.write_text(f"#!{folder}/bin/python\nfrom {entry}\nif __name__ == '__main__': raise SystemExit(main())\n")
        script.chmod(0o755)
