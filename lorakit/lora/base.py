"""What adapters need to know of the base model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from lorakit.hub import hub_id_of

_QUANTISED_COPY = re.compile(r"(-unsloth)?-(bnb-)?(\d+bit|int[48]|awq|gptq|fp8|fp16|bf16)\b.*$")


@dataclass(frozen=True)
class Target:
    """A module that an adapter may change, and where it lies within the decoder's fused projections."""

    site: int
    first_output: int
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Base:
    name: str
    targets: Mapping[str, Target]  # by transformers' name of the module

    def is_other_than(self, claimed: str | None) -> bool:
        """Whether an adapter's base name surely means another model. A path or a mirror proves nothing."""
        ours, theirs = hub_id_of(self.name), claimed and hub_id_of(claimed)
        if not ours or not theirs or "/" not in theirs:
            return False
        return not _plain_name(ours).endswith(_plain_name(theirs)) and not _plain_name(theirs).endswith(
            _plain_name(ours)
        )


def _plain_name(hub_id: str) -> str:
    return _QUANTISED_COPY.sub("", hub_id.rpartition("/")[2].lower())
