"""A workload in a loop on a machine, and the times of its contestants."""

from __future__ import annotations

import dataclasses
import statistics
from pathlib import Path

from . import ddp, store
from .entries import Recording, Step
from .hosts import Host
from .machines import Machine
from .replay import Replay

# These have fixed shapes and run on replicas, so CUDA graphs can replay them.
PLAIN = {
    "resnet50": "ResNet-50, 64 images",
    "bert-16x128": "BERT, 16 x 128 tokens",
    "bert-32x512": "BERT, 32 x 512 tokens",
    "gpt2": "GPT-2, 8 x 1024 tokens",
    "lora": "LoRA on GPT-2 medium, 4 x 512 tokens",
    "infer-resnet50": "ResNet-50 inference",
    "infer-bert": "BERT inference",
}
WORKLOADS = PLAIN | {"bert-padded": "BERT, 16 padded rows", "resnet50-codebook": "ResNet-50 with a codebook"}
LOOPS = ("ahead", "usual")
CONTESTANTS = {
    "one": "One GPU",
    "ddp": "DDP",
    "dp": "nn.DataParallel",
    "dpfast": "dpfast",
    "sharded": "With ShardedOptimizer",
    "graphs": "With graphs",
    "no_extension": "Without the extension",
}


@dataclasses.dataclass(frozen=True)
class Case:
    """Every GPU has the same number of rows, so "one" runs a single GPU's share of the batch."""

    workload: str
    machine: Machine
    host: Host
    folder: Path
    loop: str = "ahead"
    recordings: int = 1

    def keys(self, contestant: str) -> list[store.Key]:
        return [store.Key.of(self.workload, contestant, self.machine, self.loop, at) for at in range(self.recordings)]

    def recording(self, contestant: str, number: int = 0) -> Recording:
        return store.load(self.keys(contestant)[number], self.folder)

    def step(self, contestant: str, recording: Recording | None = None) -> Step:
        step = (recording or self.recording(contestant)).step
        return ddp.one_rank(step, self.machine.devices) if contestant == "ddp" else step

    def replayed(self, contestant: str, recording: Recording) -> float:
        """In milliseconds."""
        return 1e3 * Replay(self.step(contestant, recording), self.machine, self.host).seconds

    def milliseconds(self, contestant: str) -> float:
        recordings = (self.recording(contestant, number) for number in range(self.recordings))
        return statistics.median(self.replayed(contestant, recording) for recording in recordings)
