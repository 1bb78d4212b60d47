"""What a recording does as a leader, and what it does besides as a follower. Step -1 is the initial state."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer

from .._find.model_state import ModelState, held_by
from .._link.files import ENTERING, Leader, Writer
from .._link.plan import Plan
from .._link.request import STATE, Request
from .._measure.digests import same_bits
from .._measure.held import fetched, is_finite, is_gone
from .._measure.host import Tensors, is_lent, owned
from .header import COPIED, QUANTISED_STATE, RESTING
from .turn_taking import TurnTaking

MOMENTA = "momenta"  # of each group that has a rate
SHAREABLE = (*STATE, "grad/", "output/", "cut/")  # among the runs that lockstep asks for


def _groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for group in optimizer.param_groups if group.get("lr") is not None]


def momenta_of(optimizer: Optimizer) -> list[float]:
    """Zero where no schedule cycles it."""
    return [
        float(0 if "max_momentum" not in group else group["betas"][0] if "betas" in group else group["momentum"])
        for group in _groups_of(optimizer)
    ]


def _step_of(trace: Leader | None, step: int) -> Tensors:
    return trace.step(step) if trace is not None and step < trace.header["steps"] else {}


def _only_updates(optimizer: Optimizer) -> bool:
    """Whether it is known to do nothing else, and so nothing at all without gradients."""
    return type(optimizer).__module__.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def _leaves_gradients(optimizer: Optimizer) -> bool:
    """Whether they are known to be the same when the recorder's own hook hears of the update."""
    hooks = len(optimizer._optimizer_step_pre_hooks), len(optimizer._optimizer_step_post_hooks)
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and hooks == (1, 1)


class Leading:
    """It takes nothing from another run. It leaves out what its twin, the default run, has stored already."""

    def __init__(self, plan: Plan, state: ModelState, twin: Leader | None, turn_taking: TurnTaking | None) -> None:
        self._turn_taking = turn_taking
        self._plan = plan
        self._state = state
        self._twin = twin
        self.adopts_state = False  # whether it starts from the leader's, whatever its own
        self.shared: set[str] = set()  # the keys of the last file whose tensors another run has too

    def steps_with(self, step: int) -> int:
        """How many there are to record, as far as that is known once the leader has had its chance to take this one."""
        return self._plan.steps

    def may_have_average(self) -> bool:
        """Whether the leader has found one."""
        return False

    def step(self, step: int) -> Tensors | None:
        """The leader's record."""
        return None

    def state_after(self, step: int) -> Tensors | None:
        """The leader's, as this rank is to load it."""
        return None

    def arrive(self, record: Tensors) -> None:
        """At the first step of a recording that starts late."""
        record |= self._state.piled_up_gradients()

    def average(self, step: int, record: Tensors) -> Tensors:
        """Its own, which it may then give up for the leader's."""
        return self._state.average()

    def rates(self, step: int, optimizer: Optimizer, earlier: int, skipped: bool) -> list[float]:
        """Those to record, after so many of earlier optimizers."""
        return [float(group["lr"]) for group in _groups_of(optimizer)]

    def gradients(self, step: int, optimizer: Optimizer, own: Tensors, scale: float) -> tuple[Tensors, Tensors]:
        """Those to record, and those that the optimizer gets. Its `own` may be borrowed, and stay so."""
        return own if scale == 1 and _leaves_gradients(optimizer) else owned(own), own

    def after_update(self) -> None:
        """It puts back what it has changed for the update."""

    def write(self, writer: Writer, step: int, record: Tensors, fields: dict[str, Any]) -> None:
        kept = {key: each for key, each in record.items() if self._plan.keeps(key)}
        shareable = (key for key in kept if key.startswith(SHAREABLE))
        self._write(writer, step, kept, fields, shareable, _step_of(self._twin, step), None)

    def _write(
        self,
        writer: Writer,
        step: int,
        kept: Tensors,
        fields: dict[str, Any],
        shareable: Iterable[str],
        led: Tensors,
        mark: str | None,
    ) -> None:
        with torch._C.DisableTorchFunction():
            self.shared = same = {key for key in shareable if same_bits(kept[key], led.get(key))}
        own = {key: each for key, each in kept.items() if key not in same}
        places = self._turn_taking.hold(own, self._plan.start + step, step < 0) if self._turn_taking else {}
        writer.add(own, fields, mark, sorted(same), places)


class Graphless(Leading):
    """It goes without the CUDA graphs of its twin, and so takes each step from the twin's state, and says how far its
    gradients are from those that ship."""

    def _shipped(self, step: int) -> Tensors:
        tensors = _step_of(self._twin, step)
        return {} if any(map(is_gone, tensors.values())) else tensors

    def state_after(self, step: int) -> Tensors | None:
        return (self._shipped(step) or None) if step >= 0 else None

    def write(self, writer: Writer, step: int, record: Tensors, fields: dict[str, Any]) -> None:
        shipped, gaps = self._shipped(step), {}
        with torch._C.DisableTorchFunction():
            for key, own in record.items():
                if key.startswith("grad/"):
                    theirs = fetched(shipped[key], own.device).float() if key in shipped else torch.inf
                    gap = (theirs - own.float()).norm().nan_to_num(torch.inf, torch.inf)
                    gaps[f"cut/{key.removeprefix('grad/')}/shipped@step"] = gap.cpu()
        super().write(writer, step, record | gaps, fields)


class Following(Leading):
    def __init__(
        self,
        plan: Plan,
        state: ModelState,
        leader: Leader,
        request: Request | None,
        rank: int,
        turn_taking: TurnTaking | None,
    ) -> None:
        super().__init__(plan, state, None, turn_taking)
        self._leader = leader
        self._request = request
        self._rank = rank
        self.adopts_state = request is not None and request.adopts_state
        self._for_the_update = ExitStack()

    def steps_with(self, step: int) -> int:
        self._leader.wait_for(step)
        return min(self._plan.steps, self._leader.steps)

    def may_have_average(self) -> bool:
        return "ema" in self._leader.header["records"]

    def step(self, step: int) -> Tensors:
        return self._leader.step(step)

    def state_after(self, step: int) -> Tensors | None:
        """Each run records its own state first, so that the two are compared, and takes the first step from that too,
        unless it is to be probed."""
        return None if step + self._plan.start < 0 and self._request is None else self._as_this_rank(step)

    def _as_this_rank(self, step: int) -> Tensors:
        led, prefix = self._leader.step(step), f"replica/{self._rank}/"
        return led | {
            key.removeprefix(prefix): each for key, each in led.items() if self._request and key.startswith(prefix)
        }

    def arrive(self, record: Tensors) -> None:
        if self._keeps_arrival():
            record |= {ENTERING + key: each for key, each in self._state.state().items() if key.startswith("param/")}
        self._state.load_state(self._as_this_rank(-1))
        self._state.load_piled_up_gradients(self._leader.step(-1))

    def _keeps_arrival(self) -> bool:
        """What it had of its own shows whether an average has gone wrong in the steps before."""
        return self._request is not None and self.may_have_average()

    def average(self, step: int, record: Tensors) -> Tensors:
        led = self.state_after(step)
        if led is not None and step < 0 < self._plan.start:
            record |= {ENTERING + key: each for key, each in self._state.average().items() if self._keeps_arrival()}
            self._state.load_average(led)
        if led is not None and step < 0 and self.adopts_state:
            self._state.load_average(led)
        own = self._state.average()
        if led is not None and not {RESTING, COPIED} & set(self._leader.header.get("declares", [])):
            self._state.load_average(led)
        return own

    def rates(self, step: int, optimizer: Optimizer, earlier: int, skipped: bool) -> list[float]:
        """A leader that has skipped a step may have held its schedule back. Late in a long run the schedules have
        piled up their rounding too, and the pulses hold them to each other."""
        own = super().rates(step, optimizer, earlier, skipped)
        if self._request is None:
            return own
        led, skips = self._leader.step(step), self._leader.header.get("skipped", [])
        rates = led["lr"].tolist()
        if self._request.is_long and rates:
            places = [min((abs(each - rate), place) for place, each in enumerate(rates))[1] for rate in own]
            self._use_settings(optimizer, led, places)
            return [rates[place] for place in places]
        if not skipped and step not in skips and any(each < step for each in skips):
            self._use_settings(optimizer, led, range(earlier, len(rates)))
        return own

    def _use_settings(self, optimizer: Optimizer, led: Tensors, places: Iterable[int]) -> None:
        """Those of the leader's groups at these places. A schedule may cycle the momentum along with the rate."""
        for group, place in zip(_groups_of(optimizer), places, strict=False):
            own, rate = group["lr"], float(led["lr"][place])
            if float(own) == rate:
                continue
            settings: dict[str, Any] = {"lr": torch.full_like(own, rate) if isinstance(own, torch.Tensor) else rate}
            if "max_momentum" in group and MOMENTA in led:
                momentum = float(led[MOMENTA][place])
                settings |= {"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum}
            self._for_the_update.callback(group.update, {name: group[name] for name in settings})
            group.update(settings)

    def gradients(self, step: int, optimizer: Optimizer, own: Tensors, scale: float) -> tuple[Tensors, Tensors]:
        """From equal gradients the updates must be equal too, and Adam no longer magnifies their rounding."""
        if step in self._leader.header.get("skipped", []):
            return super().gradients(step, optimizer, own, scale)
        led = self._as_this_rank(step)
        if self._update_is_wasted(optimizer, led):
            for parameter in held_by(optimizer):
                self._for_the_update.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            return owned(own), {}
        with torch._C.DisableTorchFunction():
            shared = {key: led[key] for key in own if key in led and self._plan.keeps(key) and not is_gone(led[key])}
            given = {key: each for key, each in shared.items() if is_finite(each)}
            same = {key: each for key, each in given.items() if is_lent(own[key]) and same_bits(own[key], each)}
        recorded = owned(own | same)
        self._state.load_gradients(optimizer, {key: given[key] for key in given.keys() - same.keys()}, scale)
        return recorded, recorded | given

    def _update_is_wasted(self, optimizer: Optimizer, led: Tensors) -> bool:
        """A run that is not asked for its new state can spare the time and the memory of a large model's update."""
        request = self._request
        if request is not None and request.cuts_only and QUANTISED_STATE in self._leader.header["declares"]:
            return True  # that optimizer takes no float64
        if request is None or request.room is None or not _only_updates(optimizer):
            return False
        return not any(request.keeps(key, each) for key, each in led.items() if key.startswith(("param/", "optim/")))

    def after_update(self) -> None:
        self._for_the_update.close()

    def write(self, writer: Writer, step: int, record: Tensors, fields: dict[str, Any]) -> None:
        plan, request, led = self._plan, self._request, _step_of(self._leader, step)
        asked = {key: each for key, each in record.items() if request is None or request.keeps(key, led.get(key))}
        extra = set(filter(plan.keeps_for_its_gradient, asked))
        kept = {key: each for key, each in asked.items() if plan.keeps(key) or key in extra}
        shareable = extra if request is None else {key for key in kept if key.startswith(SHAREABLE)}
        self._write(writer, step, kept, fields, shareable, led, self._leader.fingerprint(step))
