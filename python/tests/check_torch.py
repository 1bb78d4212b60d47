"""Holds the recorder's patches and private names to the installed torch. It needs no other package, so that
ci/releases can run it on every release."""

import ast
import inspect
import pkgutil
import sys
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


def own_sources():
    return [file.read_text() for file in sorted(PACKAGE.rglob("*.py"))]


if __name__ == "__main__":
    sys.exit("\n".join(faults(own_sources())) or 0)
