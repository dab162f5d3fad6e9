"""Replaces an adapter again and again, at one path, and remembers which version was served when."""

import math
import shutil
import time
from dataclasses import dataclass
from itertools import cycle

import tiny

WEIGHTS = "adapter_model.safetensors"
DAMAGES = [
    lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100]),
    lambda folder: (folder / WEIGHTS).write_bytes(b""),
    lambda folder: (folder / "adapter_config.json").write_text("{"),
    lambda folder: tiny.edit_tensors(folder / WEIGHTS, lambda tensors: {k: v * math.nan for k, v in tensors.items()}),
]


@dataclass
class Tenure:
    version: str
    start: float  # when its load was sent
    end: float = math.inf  # when its successor's load was answered


class SwappedAdapter:
    """Each version is one of `originals` with a scale that no other has, and is kept in `archive` under its name."""

    def __init__(self, folder, originals, archive):
        self.name, self.folder = folder.name, folder
        self.refusals = 0
        self._originals, self._damages, self._archive = cycle(originals), cycle(DAMAGES), archive
        self.tenures = [Tenure(self._write_next(), -math.inf)]

    def versions_between(self, start, end):
        return {tenure.version for tenure in self.tenures if tenure.start <= end and start <= tenure.end}

    async def swap(self, client):
        tenure = Tenure(self._write_next(), time.monotonic())
        response = await self._load(client)
        assert response.status_code == 200, response.text
        self.tenures[-1].end = time.monotonic()
        self.tenures.append(tenure)

    async def swap_in_damaged(self, client):
        self._write_next()
        next(self._damages)(self.folder)
        response = await self._load(client)
        assert response.status_code == 400, response.text
        self.refusals += 1

    def _write_next(self):
        number = len(list(self._archive.iterdir()))
        version = shutil.copytree(next(self._originals), self._archive / f"version{number}")
        tiny.edit_json(version / "adapter_config.json", lora_alpha=9 + number / 10)
        shutil.copytree(version, self.folder, dirs_exist_ok=True)
        return version.name

    async def _load(self, client):
        body = {"lora_name": self.name, "lora_path": str(self.folder), "load_inplace": True}
        return await client.post("/v1/load_lora_adapter", json=body)
