"""With a card, these tests run on it. Without one, they run on a stand-in, and Triton interprets its kernels."""

import dataclasses
import importlib.util
import os

import pytest
import torch

if importlib.util.find_spec("triton") is None:  # it is built for Linux only
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def make_card():
    from host_card import HostCard
    from triton.runtime.interpreter import interpreter_builder

    from lorakit.backends.cuda.gpu import Gpu

    if torch.cuda.is_available() and importlib.util.find_spec("flashinfer"):
        return lambda: Gpu(torch.device("cuda", torch.cuda.current_device()))
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("a card needs lorakit's cuda extra, and the stand-in for one needs TRITON_INTERPRET=1")
    # Checking every integer operation for overflow takes most of the interpreter's time.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    return lambda: HostCard(torch.device("cpu"))


@pytest.fixture
def card(make_card):
    return make_card()


@pytest.fixture
def narrow(card):
    """Triton's interpreter cannot multiply in bfloat16."""
    return torch.bfloat16 if card.device.type == "cuda" else torch.float16
