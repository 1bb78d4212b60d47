"""What Inductor's code does within its kernels, as read off the graph that it was generated from.

The notes are stored with the code in Inductor's cache, so they are plain data.
"""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.fx import Graph, Node

from .patches import Patch

# The attribute, and the tag that keeps code without such notes out of the cache's answers.
NOTES = f"lockstep_notes_{zlib.crc32(Path(__file__).read_bytes())}"
KINDS = {
    **dict.fromkeys(["rand", "rand_like", "uniform"], "uniform"),
    **dict.fromkeys(["randn", "randn_like", "normal", "normal_functional"], "normal"),
    **dict.fromkeys(["randint", "randint_like"], "random"),
    **dict.fromkeys(["native_dropout", "bernoulli"], "bernoulli"),
}
# Uniform numbers of this dtype are compared, in this way, with this threshold; and whether Inductor emulates casts.
Mask = tuple[torch.dtype, str, float, bool]


class Random(TypedDict):
    """One call of a random operator in the script."""

    kind: str
    law: tuple[float, ...]
    seed: int  # its place among those that the code draws when it begins
    shape: list[Any]  # of numbers and formulas
    axes: list[int]  # the order in which the script gets those
    mask: Mask | None
    output: int | None  # where the code returns that mask, for the backward pass


class Notes(TypedDict):
    dtypes: set[torch.dtype]
    draws: list[Random | None]  # None for one that cannot be made again
    sizes: dict[Any, int]  # the input that holds each symbol's value


def note_graphs(undo: ExitStack) -> None:
    make = Patch.NEW_INDUCTOR_CODE.current

    def make_and_note(code: Any, current_callable: Any, graph: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        make(code, current_callable, graph, gm, *args, **kwargs)
        setattr(code, NOTES, _notes_on(gm.graph))

    Patch.NEW_INDUCTOR_CODE.apply(undo, make_and_note)
    settings: Any = torch.compiler.config
    undo.enter_context(settings.patch(cache_key_tag=settings.cache_key_tag + NOTES))


def around_code(undo: ExitStack, hook: Callable[[Notes, list[Any], Callable[[], Any]], Any]) -> None:
    """`hook` gets the notes, the inputs, and what runs the code. That empties the list of inputs."""
    call = Patch.INDUCTOR_CODE_CALL.current

    def call_with_notes(code: Any, inputs: list[Any]) -> Any:
        notes = getattr(code, NOTES, None)
        return call(code, inputs) if notes is None else hook(notes, inputs, lambda: call(code, inputs))

    Patch.INDUCTOR_CODE_CALL.apply(undo, call_with_notes)


def _notes_on(graph: Graph) -> Notes:
    values = [node.meta.get("val") for node in graph.nodes]
    inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    lookups = [node for node in graph.nodes if _name_of(node.target) == "inductor_lookup_seed"]
    lookups = sorted((each for each in lookups if each.args[0].op != "placeholder"), key=lambda each: each.args[1])
    has_one_source = len({each.args[0] for each in lookups}) == 1
    sizes = {each.node.expr: place for place, each in enumerate(inputs) if isinstance(each, torch.SymInt)}
    users = [user for lookup in lookups for user in lookup.users if user.op != "output"]
    draws = [_random_from(user) if has_one_source else None for user in users]
    return {
        "dtypes": {each.dtype for each in values if isinstance(each, torch.Tensor)},
        "draws": [each if each and _symbols_in(each["shape"]) <= sizes.keys() else None for each in draws],
        "sizes": sizes,
    }


def _name_of(operator: object) -> str:
    return str(getattr(operator, "__name__", "")).partition(".")[0]


def _origin_of(node: Node) -> str:
    return _name_of(node.meta.get("original_aten"))


def _symbols_in(shape: list[Any]) -> set[Any]:
    return {symbol for length in shape for symbol in getattr(length, "free_symbols", ())}


def _random_from(node: Any) -> Random | None:
    origin = _origin_of(node)
    kind = KINDS.get(origin, "")
    if not kind or not _name_of(node.target).startswith("inductor_rand"):
        return None
    numbers = node.meta["val"]
    random: Random = {
        "kind": kind,
        "law": node.args[:2] if kind == "random" else (0, 1),
        "seed": node.args[3 if kind == "random" else 1].args[1],
        "shape": [each.node.expr if isinstance(each, torch.SymInt) else each for each in numbers.shape],
        "axes": list(range(numbers.dim())),
        "mask": None,
        "output": None,
    }
    while len(users := [each for each in node.users if _origin_of(each) == origin]) == 1:
        node, name = users[0], _name_of(users[0].target)
        if name == "permute":
            random["axes"] = [random["axes"][axis] for axis in node.args[1]]
        elif kind == "bernoulli" and name in ("gt", "lt"):
            return _as_mask(random, node) if isinstance(node.args[1], float) else None
        elif name not in ("convert_element_type", "clone"):
            break
    symbolic = any(isinstance(each, Node) for each in random["law"])
    return None if kind == "bernoulli" or symbolic or _depends_on_its_kernel(numbers.device) else random


def _as_mask(random: Random, node: Any) -> Random | None:
    from torch._inductor import config

    (numbers, threshold), comparison, outputs = node.args, _name_of(node.target), node.graph.output_node().args[0]
    random["law"] = (1 - threshold if comparison == "gt" else threshold,)
    random["mask"] = numbers.meta["val"].dtype, comparison, threshold, config.emulate_precision_casts
    random["output"] = outputs.index(node) if node in outputs else None
    return None if random["output"] is None and _depends_on_its_kernel(node.meta["val"].device) else random


def _depends_on_its_kernel(device: torch.device) -> bool:
    """With rand4x, a seed gives other numbers in each shape of block."""
    if device.type == "cpu":
        return False
    from torch._inductor import config
    from torch._inductor.codegen.triton import TritonOverrides

    return bool(getattr(config, "use_rand4x", hasattr(TritonOverrides, "_can_use_4x_random")))
