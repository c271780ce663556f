"""Replicas run only with proof that they give one device's result. The first lane of a new kind of call gets it."""

from .agreement import Agreement
from .frames import require_whole_batch
from .guard import Guard
from .journal import Journal
from .proof import Proof, Proofs
from .stop import Doubt, Stop, Unproven
from .watched import Subtree

__all__ = [
    "Agreement",
    "Doubt",
    "Guard",
    "Journal",
    "Proof",
    "Proofs",
    "Stop",
    "Subtree",
    "Unproven",
    "require_whole_batch",
]
