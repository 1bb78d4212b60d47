"""The `sitecustomize` of a training that lockstep runs. It waits for torch, and then attaches the recorder."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _AfterTorch:
    """A finder that lets the usual ones find torch, and only adds to what loading it does. The recorder needs
    safetensors.torch too, so it waits for that if the script is importing torch through it."""

    asking = False
    loading = 0

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in ("torch", "safetensors.torch") or self.asking:
            return None
        self.asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.asking = False
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_attach(module: ModuleType) -> None:
            self.loading += 1
            try:
                load(module)
            finally:
                self.loading -= 1
            if not self.loading:
                sys.meta_path.remove(self)
                if module.__name__ != "torch":  # which the import is about to do
                    vars(sys.modules["safetensors"])["torch"] = module
                _import_recorder("_roles.runner").attach_to_process()

        spec.loader.exec_module = load_and_attach  # type: ignore[method-assign]
        return spec


def _import_recorder(module: str) -> ModuleType:
    """This copy of it, whatever else the script's path holds."""
    sys.path.insert(0, os.path.dirname(__file__))
    try:
        return importlib.import_module(f"lockstep.{module}")
    finally:
        del sys.path[0]


def _run_the_users_own() -> None:
    own = os.path.dirname(__file__)
    others = [folder for folder in sys.path[sys.path.index(own) :] if folder != own]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "LOCKSTEP_RUN" in os.environ:
    if "LOCKSTEP_FILES_HELD" not in os.environ:
        _import_recorder("_link.file_guard").guard_python_writers()
    sys.meta_path.insert(0, _AfterTorch())
_run_the_users_own()
