"""Calls both sides on one input, and gathers what the judge needs. harness/core/calls/caller.hpp is the other end."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .._measure.host import Tensors, copy_of
from .arguments import Arguments, same_values
from .derived import Derivation, Example
from .holdings import put_back
from .pair import Arithmetic, Pair
from .regrouping import regrouped
from .results import set_fills_apart
from .side import FEW_ELEMENTS, Outcome, Passes, Refusal
from .whole_numbers import take_whole_numbers

DRAWS_AN_INPUT = 1000
POOLED = 16


@dataclass
class Input:
    number: int  # of its example
    example: Example
    derivation: Derivation
    first_draw: int

    def arguments(self, draw: int) -> Arguments:
        return self.derivation.ways[0](self.example.with_values(self.first_draw + draw))


@dataclass
class Trial:
    truth: Tensors
    own: Tensors
    candidate: Tensors
    facts: dict[str, Any] = field(default_factory=dict)

    def records(self) -> list[Tensors]:
        return [self.truth, self.own, self.candidate]


@dataclass
class Call:
    """One of the candidate's."""

    key: tuple[int, int]  # the input, and the draw
    arguments: Arguments
    passes: Passes
    outcome: Outcome


def inputs_of(examples: list[Example], derives: bool, has_weights: bool) -> Iterator[Input]:
    for number, example in enumerate(examples):
        yield Input(number, example, Derivation("given", "", [lambda same: same]), 0)
        for place, derivation in enumerate(example.derivations(has_weights), 1):
            if derives or derivation.kind == "again":
                yield Input(number, example, derivation, place * DRAWS_AN_INPUT + place)


class Trials:
    def __init__(self, pair: Pair, inputs: list[Input]) -> None:
        self.pair = pair
        self.inputs = inputs
        self.latest: Call | None = None
        self._without: set[str] = set()  # outputs that have no gradient in the reference
        self._tensors: dict[int, Arguments] = {}  # that the candidate has had for an example

    def call_candidate(self, place: int, draw: int, passes: Passes | None = None) -> Call:
        """It goes first, so that no memory which it fails to write holds the reference's result."""
        chosen = self.inputs[place]
        kind = chosen.derivation.kind
        self.pair.weights.choose(kind == "weights")
        self._choose_a_way(chosen)
        arguments = chosen.arguments(draw)
        # A cache may go by the identity or the address of a tensor.
        if chosen.number not in self._tensors:
            self._tensors = {chosen.number: chosen.example.arguments.copies()}
        own = self._tensors[chosen.number].refill(arguments)
        passes = replace(passes or Passes(), without=self._without, restrided=kind == "strides")
        if kind == "overlap":
            passes = replace(passes, meanwhile=chosen.arguments(draw + 1))
        return Call((place, draw), arguments, passes, self.pair.call_candidate(own, arguments, passes))

    def _choose_a_way(self, chosen: Input) -> None:
        while len(chosen.derivation.ways) > 1:
            with suppress(Refusal):
                self.pair.call_reference(chosen.arguments(DRAWS_AN_INPUT - 1), {}, Arithmetic(), Passes())
                del chosen.derivation.ways[1:]
                return
            del chosen.derivation.ways[0]

    def _call(self, place: int, draw: int) -> Call:
        if self.latest is None or self.latest.key != (place, draw):
            earlier = self.latest.outcome if self.latest is not None else Outcome({})
            self.latest = self.call_candidate(place, draw, Passes(earlier=earlier))
            self.latest.passes = replace(self.latest.passes, earlier=None)
        return self.latest

    def whole(self, place: int, draw: int, jitters: bool) -> Trial:
        """With `jitters`, the reference gets arguments that are moved by a rounding."""
        pair, call = self.pair, self._call(place, draw)
        passes = Passes(restrided=call.passes.restrided)
        own, arithmetic = self._own(call, call.arguments, passes)
        pair.state.pair_by_value(own, call.outcome)
        if needless := call.outcome.differentiable - own.differentiable - self._without:
            self._without |= needless
            self.latest = call = self.call_candidate(place, draw)
            own = self._own(call, call.arguments, passes)[0]
        truth = pair.call_truth(call.arguments, call.outcome.found, lambda: passes)
        format_ = pair.format_of(call.arguments, own, call.outcome)

        def jittered(probe: int) -> Outcome:
            dtype = getattr(torch, {"tf32": "float16"}.get(format_, format_))
            return self._own(call, self.inputs[place].example.jittered(call.arguments, probe, dtype), passes)[0]

        trial = self._trial(call, truth, jittered(0) if jitters else own, call.outcome)
        lowered = arithmetic != Arithmetic() or any(a.dtype != b.dtype for a, b in pair.namesakes.values())
        trial.facts |= {
            "format": format_,
            "lowered": lowered,
            "draws": {"reference": own.draws, "candidate": call.outcome.draws},
            "spoilt": call.outcome.spoilt,
            "spends_gradients": call.outcome.spends_gradients and not own.spends_gradients,
            "detached": sorted(own.differentiable - call.outcome.differentiable),
            "overwritten": _overwritten(call.outcome, own),
            "dtypes": [
                [name, str(each.dtype), str(call.outcome.outputs[name].dtype)]
                for name, each in own.outputs.items()
                if not lowered and name in call.outcome.outputs and each.dtype != call.outcome.outputs[name].dtype
            ],
            "counts": take_whole_numbers(trial.records(), lambda at: pair.results(jittered(at), pair.plain)[0]),
        }
        trial.truth |= {f"cut/{name}@called": torch.tensor(1) for name in pair.called if name.isidentifier()}
        return trial

    def pooled(self, place: int, draw: int) -> Trial:
        """The results with few elements, stacked over several draws."""
        records: list[dict[str, list[torch.Tensor]]] = [{}, {}, {}]
        for number in range(POOLED):
            trial = self.whole(place, draw + number, False)
            for pool, record in zip(records, trial.records(), strict=True):
                for key, each in record.items():
                    if each.numel() < FEW_ELEMENTS and not key.startswith("cut/"):
                        pool.setdefault(key, []).append(each.flatten())
        truth, own, candidate = ({key: torch.cat(parts) for key, parts in pool.items()} for pool in records)
        return Trial(truth, own, candidate, trial.facts)

    def by_layers(self, place: int, draw: int, reach: float) -> Trial:
        from .layers import Layers  # slow to import

        pair, call = self.pair, self._call(place, draw)
        with ExitStack() as undo:
            for name, buffer in pair.fast.buffers().items():
                undo.callback(put_back, buffer, buffer.detach().clone())
                put_back(buffer, call.outcome.found.get(name, buffer).clone())
            layers = Layers(undo, pair.fast)
            watched = pair.call_candidate(call.arguments.copies(), call.arguments, layers.around(call.passes))
            (led, keyed), lines = layers.take(), layers.lines
        passes = Passes(restrided=call.passes.restrided)
        with ExitStack() as undo:
            layers = Layers(undo, pair.plain)
            plain = self._own(call, call.arguments, layers.around(passes))[0]
            keyed |= {f"cut/{name}@0": each for name, each in regrouped(led, layers.take()[0]).items()}
        with ExitStack() as undo:
            layers = Layers(undo, pair.plain, keyed, reach)
            own = self._own(call, call.arguments, layers.around(passes))[0]
            own_cuts, lines = layers.take()[1], layers.lines | lines
        with ExitStack() as undo:

            def following() -> Passes:
                nonlocal layers
                undo.close()
                layers = Layers(undo, pair.plain, keyed, reach)
                return layers.around(passes)

            truth = pair.call_truth(call.arguments, call.outcome.found, following)
            true_cuts = layers.take()[1]
        trial = self._trial(call, truth, own, watched)
        take_whole_numbers(trial.records(), None)
        shipped, seen = (pair.results(each, pair.fast)[0] for each in (call.outcome, watched))
        same = shipped.keys() == seen.keys() and all(same_values(each, seen[key]) for key, each in shipped.items())
        trial.facts |= {"format": pair.format_of(call.arguments, plain, call.outcome), "ships": same, "lines": lines}
        return Trial(trial.truth | true_cuts, trial.own | own_cuts, trial.candidate | keyed, trial.facts)

    def _own(self, call: Call, arguments: Arguments, passes: Passes) -> tuple[Outcome, Arithmetic]:
        arithmetic = self.pair.candidates_arithmetic(call.outcome)
        return self.pair.call_reference(arguments, call.outcome.found, arithmetic, passes), arithmetic

    def _trial(self, call: Call, truth: Outcome, own: Outcome, candidate: Outcome) -> Trial:
        """What the reference writes to its arguments is a result too, and so is a buffer that either side updates."""
        pair, records = self.pair, []
        if len(own.outputs) == len(candidate.outputs) and own.outputs.keys().isdisjoint(candidate.outputs):
            candidate = replace(candidate, outputs=dict(zip(own.outputs, candidate.outputs.values(), strict=True)))
        calls = truth, own, candidate
        within = [name for name, each in own.within.items() if all(_has(one.within, name, each) for one in calls)]
        alone: list[str] = []
        states = pair.state.results(*calls) if call.passes.meanwhile is None else [{}, {}, {}]  # of two calls
        for outcome, state in zip(calls, states, strict=True):
            record, unpaired = pair.results(outcome, pair.fast if outcome is candidate else pair.plain)
            for name in own.changed:
                record[f"output/args.{name}"] = outcome.changed.get(name, copy_of(call.arguments.tensors[name]))
            records.append(record | state | {f"output/{name}": outcome.within[name] for name in within})
            alone += unpaired
        set_fills_apart(*records)
        arguments = [pair.key_of_argument(name) for name in call.arguments.tensors]
        facts = {"unpaired": sorted(set(alone)), "arguments": arguments, "has_float64": pair.has_float64}
        unmatched = [f"output/{name}" for name in own.within if name not in within] + pair.state.unpaired(own)
        return Trial(records[0], records[1], records[2], facts | {"unmatched": unmatched})


def _has(tensors: Tensors, name: str, like: torch.Tensor) -> bool:
    return name in tensors and tensors[name].shape == like.shape


def _overwritten(candidate: Outcome, own: Outcome) -> dict[str, str]:
    """What each argument has come to hold that the reference leaves alone."""

    def is_among(tensor: torch.Tensor, others: Any) -> bool:
        return any(same_values(tensor.flatten(), each.flatten()) for each in others)

    return {
        name: "gradient"
        if is_among(candidate.left.get(name, values), candidate.gradients.values())
        else "result"
        if is_among(values, candidate.outputs.values())
        else "other"
        for name, values in (candidate.left | candidate.changed).items()
        if name not in own.changed | own.left
    }
