"""Holds the recorder's patches, its private names and its cuts in compiled code to the installed torch. It needs no
other package, so that ci/releases can run it on every release."""

import ast
import inspect
import pkgutil
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

PACKAGE = Path(__file__).parents[1] / "lockstep"
sys.path.insert(0, str(PACKAGE.parent))

# The recorder asks whether these are there.
SINCE_2_9 = {"torch._C._get_fp32_precision_getter", "torch._C._set_fp32_precision_setter"}


def fault_of(owner, name, *first):
    """Empty if the patch fits."""
    try:
        holder = pkgutil.resolve_name(owner)
        real = getattr(holder("cpu") if holder is torch.amp.GradScaler and name == "_enabled" else holder, name)
    except (AttributeError, ImportError) as error:
        return f"{owner} {name}: {error}"
    taken = tuple(inspect.signature(real).parameters)[: len(first)] if first else ()
    return "" if taken == first else f"{owner} {name} begins with {taken}, and not with {first}"


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            names = [f"{node.module}.{each.name}" for each in node.names]
        for name in names:
            if name.startswith("torch.") and "._" in name and all(map(str.isidentifier, name.split("."))):
                yield name


def patches_past_the_table(source):
    """Calls of replace or setattr on something of torch's."""
    tree = ast.parse(source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level == 0]
    of_torch = {each.asname or each.name for node in imports if node.module.startswith("torch") for each in node.names}
    for node in ast.walk(tree):
        place = {"replace": 1, "setattr": 0}.get(ast.unparse(node.func)) if isinstance(node, ast.Call) else None
        if (
            place is not None
            and len(node.args) > 2
            and ast.unparse(node.args[place]).partition(".")[0] in {"torch", *of_torch}
        ):
            yield ast.unparse(node)


def faults(sources):
    from lockstep._torch.patches import Patch

    found = [fault_of(*patch.value) for patch in Patch]
    for source in sources:
        found += [fault_of(*name.rsplit(".", 1)) for name in sorted(set(private_names(source)) - SINCE_2_9)]
        found += [f"{call} is not in the table of patches" for call in patches_past_the_table(source)]
    return [each for each in found if each]


def compiled_step(backend, watched):
    """Its graphs, its bits, its cuts and its dropout masks."""
    from lockstep._find.model_state import ModelState
    from lockstep._link.micro_batches import MicroBatch
    from lockstep._torch.inductor import note_graphs
    from lockstep._watch.draws import Draws
    from lockstep._watch.fp8 import Fp8
    from lockstep._watch.inductor_draws import watch_inductors_draws
    from lockstep._watch.products import Products

    torch.compiler.reset()
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Dropout(0.25), torch.nn.Linear(32, 4)
    model, x = torch.nn.Sequential(*layers), torch.randn(16, 8, 32)
    seen, graphs = MicroBatch(training=True), []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    with ExitStack() as undo:
        if watched:
            draws, fp8 = Draws(), Fp8(undo, lambda: True, lambda: False)
            draws.install(undo)
            note_graphs(undo)
            watch_inductors_draws(undo, draws)
            draws.watch(True, None)
            draws.begin(seen, None)
            products = Products(undo, ModelState(model, [], None, False, {}), lambda: 1.0, fp8)
            products.begin(seen.cuts)
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compile(model, backend=keep)(x).float().square().mean()
        if watched:
            products.end()
            products.in_backward = True
        loss.backward()
    return graphs, [loss.item(), *(each.grad.tolist() for each in model.parameters())], seen.cuts, seen.draws


def faults_of_watching(backend):
    (graphs, bits, _, _), (watched_graphs, watched_bits, cuts, draws) = (
        compiled_step(backend, each) for each in (0, 1)
    )
    dropped = cuts.get("3.weight/matmul/0/in", torch.ones(1)).flatten() == 0
    claims = {
        "has the same graphs": graphs == watched_graphs,
        "gives the same bits": bits == watched_bits,
        "shows every cut": len(cuts) == 2 * 4 - 2,  # nothing goes back through the first layer
        "shows its dropout": len(draws) == 1 and bool(dropped[~draws[0].values.flatten()].all()),
    }
    return [f"watched, code from {backend} no longer {claim}" for claim, holds in claims.items() if not holds]


def own_sources():
    return [file.read_text() for file in sorted(PACKAGE.rglob("*.py"))]


if __name__ == "__main__":
    sys.exit("\n".join(faults(own_sources()) + faults_of_watching("inductor")) or 0)
