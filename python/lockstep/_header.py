"""Gathers what trace.json says of a run."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ._files import Leader
from ._passes import Seen
from ._precision import coarsest

LOCAL_BATCH_NORM = "batch-norm-per-piece"
OWN_NOISE = "own-noise"
RERUN = "rerun"
OTHER_OPTIMIZER = "other-optimizer"
DISCOVERED = "discovered"
FEW_SAMPLES = 4
USUAL_KINDS = ("input", "draw", "output", "loss", "grad", "grad_norm", "lr", "param", "buffer", "optim")
PLACEMENTS = {"input": "sharded:0", "output": "sharded:0", "loss": "partial", "grad": "owned", "lr": "owned"}


class Header:
    def __init__(
        self, fixed: dict[str, Any], optional_kinds: list[str], leader: Leader | None, declares: set[str]
    ) -> None:
        self.sets_fallback_random = False
        self.opens_attention = False
        self.has_several_twins = False
        self.doubts_average = False  # a mere copy of the weights is no average until it has moved
        self.omits_passes = False  # the leader calls another part of the model
        self._draws = False
        self._fixed = fixed
        self._records = [*USUAL_KINDS, *optional_kinds]
        self._placements: dict[str, str] = {}
        self._omitted: set[str] = set()
        self._skipped: list[int] = []
        self._formats = {fixed["precision"]}
        self._declares = {"inferred-loss", "smooth"} | declares
        if leader is not None and OWN_NOISE not in leader.header.get("declares", []):
            self._declares.add("replayed-noise")

    def add_step(self, step: int, ranks: Sequence[Seen], omitted: set[str], skipped: bool) -> None:
        self._omitted |= omitted
        self._skipped += [step] * skipped
        micro_batches = sum(len(seen.micro_batches) for seen in ranks)
        facts = self._fixed["env"]
        facts.setdefault("samples", sum(each.rows for seen in ranks for each in seen.micro_batches))
        facts.setdefault("loss_scale", ranks[0].loss_scale if ranks else 1)
        for seen in ranks:
            self._declares |= {"compiled"} if seen.compiled else set()
            self._draws |= bool(seen.draws) or any(each.draws for each in seen.micro_batches)
            self._formats |= seen.formats
            if seen.hidden_tf32 and "float32" in self._formats:
                self._formats.add("tf32")
            unseen = ["input", "draw", "output"] * (not seen.micro_batches) + ["loss"] * (not seen.losses)
            self._records = [kind for kind in self._records if kind not in unseen]
            if micro_batches > 1:
                self._declares |= {"any-row-order", LOCAL_BATCH_NORM} if seen.batch_norm else {"any-row-order"}
            if seen.batch_norm and any(micro_batch.rows <= FEW_SAMPLES for micro_batch in seen.micro_batches):
                self._declares.add("few-samples-in-batch-norm")
            if seen.ambiguous and (
                "adopted-batch-norm" in self._declares or any(micro_batch.digests for micro_batch in seen.micro_batches)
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

    def set_names(self, ranks: Sequence[dict[str, list[str]]]) -> None:
        """Each stage of a pipeline has its own."""
        for field in ranks[0] if ranks else ():
            self._fixed[field] = list({name: None for names in ranks for name in names[field]})

    def set_weights(self, weights: str) -> None:
        if not self._skipped:  # a timed run cannot count those
            self._fixed["env"]["weights"] = weights

    def place(self, keys: Iterable[str]) -> None:
        """For a run on several ranks. The state is replicated."""
        kinds = {key: key.split("/")[0] for key in keys}
        self._placements = {key: PLACEMENTS[kind] for key, kind in kinds.items() if kind in PLACEMENTS}

    def fields(self) -> dict[str, Any]:
        left_out = ["ema"] * self.doubts_average + ["input", "output"] * self.omits_passes
        return self._fixed | {
            "precision": coarsest(self._formats),
            "setup": self._fixed["setup"] | {"arithmetic": coarsest(self._formats)},
            "placements": self._placements,
            "records": [kind for kind in self._records if kind not in left_out],
            "omitted": sorted(self._omitted),
            "skipped": self._skipped,
            "declares": sorted(self._declares),
            "notes": self._notes(),
        }

    def _notes(self) -> list[str]:
        notes = []
        if self.sets_fallback_random and self._draws and "compiled" in self._declares:
            notes.append(
                "While it was judged, Inductor's fallback_random was set, so that its draws could be replayed."
            )
        if self.opens_attention:
            notes.append(
                "While it was judged, attention with dropout ran without its fused kernel, which hides the mask."
            )
        if self.has_several_twins:
            notes.append(
                "Several copies of the model could be its EMA, so none was compared. lockstep.record names one."
            )
        return notes


def environment(device: torch.device, ranks: int) -> dict[str, Any]:
    facts = {"torch": str(torch.__version__), "device": str(device), "threads": torch.get_num_threads(), "ranks": ranks}
    return facts | (
        {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" and torch.cuda.is_initialized() else {}
    )
