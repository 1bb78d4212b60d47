"""Gathers what trace.json says of a run."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._find.averages import Averages, Motion
from .._link.files import Leader
from .._watch.passes import Seen
from .._watch.precision import coarsest
from .._watch.visible_noise import StandIns

LOCAL_BATCH_NORM = "batch-norm-per-piece"
OWN_NOISE = "own-noise"
RERUN = "rerun"
OTHER_OPTIMIZER = "other-optimizer"
DISCOVERED = "discovered"
GRAPHLESS = "graphless"
SKIPS_STEPS = "skips-steps"
PASSES_IN_UPDATE = "passes-in-update"
QUANTISED_STATE = "quantised-state"
RESTING, COPIED = "resting-average", "copied-average"
FEW_SAMPLES = 4
USUAL_KINDS = ("input", "draw", "output", "loss", "grad", "grad_norm", "lr", "param", "buffer", "optim")
PLACEMENTS = {"input": "sharded:0", "output": "sharded:0", "loss": "partial", "grad": "owned", "lr": "owned"}


class Header:
    def __init__(
        self, fixed: dict[str, Any], optional_kinds: list[str], leader: Leader | None, declares: set[str]
    ) -> None:
        self.stand_ins: StandIns | None = None
        self.omits_passes = False  # the leader calls another part of the model
        self._inductor_draws = False
        self._unjudged: dict[tuple[str, str], str] = {}
        self._motion = Motion.UNRELATED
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
            self._declares |= {"fp8"} if seen.fp8 else set()
            self._inductor_draws |= seen.inductor_draws
            if seen.missed_inductors_draws:
                why = "it drew numbers that could not be read; set Inductor's fallback_random in the script"
                self.leave_unjudged("generator", "Inductor's own generator", why)
            self._formats |= seen.formats
            if seen.lines:
                self._fixed["lines"] = seen.lines | self._fixed.get("lines", {})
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

    def set_facts(self, **facts: object) -> None:
        self._fixed["env"] |= facts

    def declare(self, facts: dict[str, bool]) -> None:
        self._declares = {fact for fact in self._declares | facts.keys() if facts.get(fact, True)}

    def leave_unjudged(self, kind: str, what: str, why: str) -> None:
        """docs/reports.md has the kinds."""
        self._unjudged.setdefault((kind, what), why)

    def add_averages(self, found: Averages) -> None:
        if found.undecided:
            why = "several copies of the sharded model could be one; name it with ema= in lockstep.record"
            self.leave_unjudged("average", "ema", why)
        if found.motion > Motion.UNRELATED and found.motion >= self._motion:
            self._motion = found.motion
            self._records += ["ema"] * ("ema" not in self._records)
            self.declare({RESTING: found.motion == Motion.RESTING, COPIED: found.motion == Motion.COPIED})
            if found.motion > Motion.RESTING:
                self.set_facts(average=found.holder)

    def place(self, keys: Iterable[str]) -> None:
        """For a run on several ranks. The state is replicated."""
        kinds = {key: key.split("/")[0] for key in keys}
        self._placements = {key: PLACEMENTS[kind] for key, kind in kinds.items() if kind in PLACEMENTS}

    def fields(self) -> dict[str, Any]:
        left_out = ["input", "output"] * self.omits_passes
        return self._fixed | {
            "precision": coarsest(self._formats),
            "setup": self._fixed["setup"] | {"arithmetic": coarsest(self._formats)},
            "placements": self._placements,
            "records": [kind for kind in self._records if kind not in left_out],
            "omitted": sorted(self._omitted),
            "skipped": self._skipped,
            "declares": sorted(self._declares),
            "unjudged": [[kind, what, why] for (kind, what), why in (self._unjudged | self._stand_ins()).items()],
        }

    def _stand_ins(self) -> dict[tuple[str, str], str]:
        """The kernels that ship, and that others replaced while the run was recorded."""
        replaced: dict[tuple[str, str], str] = {}
        if self.stand_ins is None:
            return replaced
        if self.stand_ins.generator and self._inductor_draws:
            replaced["generator", "Inductor's own generator"] = (
                "fallback_random was set while the run was judged, so that its draws could be replayed"
            )
        if self.stand_ins.attention:
            replaced["attention", "fused attention with dropout"] = (
                "that kernel hides its mask, so PyTorch's plain one took its place while the run was judged"
            )
        return replaced


def environment(device: torch.device, ranks: int) -> dict[str, Any]:
    facts = {"torch": str(torch.__version__), "device": str(device), "threads": torch.get_num_threads(), "ranks": ranks}
    return facts | (
        {"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" and torch.cuda.is_initialized() else {}
    )
