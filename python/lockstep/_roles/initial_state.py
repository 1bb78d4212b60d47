"""State counts once it has been set. Until its first pass, a layer may hold whatever torch.empty gave it."""

import torch

from .._find.model_state import ModelState
from .._measure.digests import same_bits
from .._measure.held import fetched, is_gone
from .._measure.host import Tensors

UNSET = "unset/"  # in a leader's initial state, what the tensors held that its first pass then changed
WEIGHTS = ("param/", "buffer/")
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
NEAR = 0.05  # as a cast to 16 bits leaves a tensor, or a computation in them
NEAR_IN_FLOAT32 = 1e-3


def _is_within(share: float, own: torch.Tensor, led: torch.Tensor) -> bool:
    if own.shape != led.shape or is_gone(led):
        return False
    values = fetched(led, own.device).double()
    return bool((own.double() - values).norm() <= share * values.norm())


def _is_cast(own: torch.Tensor, led: torch.Tensor) -> bool:
    return same_bits(own.to(led.dtype), led) or (
        not is_gone(led) and same_bits(fetched(led, own.device).to(own.dtype), own)
    )


class InitialState:
    def __init__(self, state: ModelState, own: Tensors, led: Tensors | None, altered: bool) -> None:
        """`own` is the record of the initial state, which this changes. A follower has the leader's as `led`."""
        self._state = state
        self._own = own
        self._led = led
        self._altered = altered
        self._sums: dict[str, int] | None = None
        self._withheld: set[str] = set()
        self._set: Tensors = {}

    def to_load(self) -> Tensors:
        """The leader's state, but for what this run may be about to set by itself."""
        led = dict(self._led or {})
        with torch._C.DisableTorchFunction():
            for key in [key for key in self._own if key.startswith(WEIGHTS) and key in led]:
                own, unset = self._own[key], UNSET + key in led
                led[key] = led.get(UNSET + key, led[key])
                if not (_is_cast(own, led[key]) or ((self._altered or not unset) and _is_within(NEAR, own, led[key]))):
                    self._withheld.add(key)
                    del led[key]
        return led

    def before_first_pass(self) -> None:
        self._sums = dict(self._state.sums())

    def after_first_pass(self) -> None:
        before, self._sums = self._sums, None
        if before is not None:
            changed = {
                key for key, now in self._state.sums() if key.startswith(WEIGHTS) and before.get(key, now) != now
            }
            self._set = self._state.state(changed)

    def settle(self, near: float | None) -> None:
        """Before the first update. A follower that has set a parameter to within `near` of the leader's takes that.
        Whatever its own has done to the pass is judged there."""
        self.after_first_pass()
        own, led, taken = self._own, self._led, {}
        with torch._C.DisableTorchFunction():
            for key, values in self._set.items():
                if key.endswith(STATISTICS):
                    continue
                if led is None:
                    own[UNSET + key] = own[key]
                    own[key] = values if key.startswith("param/") else own[key].nan_to_num(0, 0, 0)
                elif key.startswith("buffer/"):
                    own[key] = led[key] if key in self._withheld or UNSET + key in led else own[key]
                elif near is not None and key in led and _is_within(near, values, led[key]):
                    own[key] = taken[key] = led[key]
                else:
                    own[key] = values
            self._state.load_weights(taken)
