"""Gathers what trace.json says of a run."""

from collections.abc import Sequence
from typing import Any

import torch

from ._files import Leader
from ._passes import Seen
from ._precision import coarsest

BATCH_NORM_PER_PIECE = "batch-norm-per-piece"
OWN_NOISE = "own-noise"
FEW_SAMPLES = 4


class Header:
    def __init__(self, fixed: dict[str, Any], has_ema: bool, leader: Leader | None, adopts_batch_norm: bool) -> None:
        self._fixed = fixed
        self._records = ["input", "draw", "output", "loss", "grad", "lr", "param", "buffer", "optim"] + [
            "ema"
        ] * has_ema
        self._omitted: set[str] = set()
        self._skipped: list[int] = []
        self._formats = {fixed["precision"]}
        self._declares = {"inferred-loss", "smooth"}
        if leader is not None and OWN_NOISE not in leader.header.get("declares", []):
            self._declares.add("replayed-noise")
        if adopts_batch_norm:
            self._declares.add("adopted-batch-norm")

    def add_step(self, step: int, ranks: Sequence[Seen], omitted: set[str], skipped: bool) -> None:
        self._omitted |= omitted
        self._skipped += [step] * skipped
        pieces = sum(len(seen.pieces) for seen in ranks)
        for seen in ranks:
            self._formats |= seen.formats
            if seen.hidden_tf32 and "float32" in self._formats:
                self._formats.add("tf32")
            unseen = ["input", "draw", "output"] * (not seen.pieces) + ["loss"] * (not seen.losses)
            self._records = [kind for kind in self._records if kind not in unseen]
            if pieces > 1:
                self._declares |= {"any-row-order", BATCH_NORM_PER_PIECE} if seen.batch_norm else {"any-row-order"}
            if seen.batch_norm and any(piece.rows <= FEW_SAMPLES for piece in seen.pieces):
                self._declares.add("few-samples-in-batch-norm")
            if seen.ambiguous and (
                "adopted-batch-norm" in self._declares or any(piece.digests for piece in seen.pieces)
            ):
                self._declares.add("ambiguous-rows")
            if seen.decides or not seen.losses:
                self._declares.discard("smooth")
            if seen.unseen_noise:
                self._declares.add(OWN_NOISE)
            if seen.unseen_noise or seen.unmatched_noise:
                self._declares.discard("replayed-noise")
            if not seen.all_claimed:
                self._declares.discard("adopted-batch-norm")

    def fields(self) -> dict[str, Any]:
        return self._fixed | {
            "precision": coarsest(self._formats),
            "records": self._records,
            "omitted": sorted(self._omitted),
            "skipped": self._skipped,
            "declares": sorted(self._declares),
        }


def environment(device: torch.device, ranks: int) -> dict[str, Any]:
    return {"torch": str(torch.__version__), "device": str(device), "threads": torch.get_num_threads(), "ranks": ranks}
