"""Records a PyTorch training as a trace that `lockstep compare` can judge."""

from ._recorder import record

__all__ = ["record"]
