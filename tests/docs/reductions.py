"""The commands of the manual that do not run as typed, and what runs in their place. Each is too slow in full."""

import re

REDUCTIONS = {
    # One file of the suite.
    r"^make test$": r"\g<0> ARGS=tests/base/test_machine.py",
    # make only prints what it would run.
    r"^make (bench\b.*)": r"make -n \1",
    # Only its syntax is checked: it compiles llama.cpp.
    r"^benchmarks/install-llama": r"bash -n \g<0>",
    # pip builds only the metadata. `make test-install` does the rest.
    r'^pip install ((?:-e )?"?\..*)': r"pip install --dry-run --no-deps \1",
    # One step, unless the page gives a number, and one held-out item.
    r"python examples/train_\w+\.py": r"\g<0> --steps 1",
    r"python examples/train_\w+\.py.*": r"\g<0> --items 1",
    # It reads its arguments and stops, where it would open a browser.
    r"^jupyter lab .*": r"\g<0> --show-config",
}


def reduced(command):
    for pattern, replacement in REDUCTIONS.items():
        command = re.sub(pattern, replacement, command)
    return command
