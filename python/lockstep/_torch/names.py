"""What torch's wrappers do to the names of parameters."""

import re


def unwrapped(name: str) -> str:
    """Without what DistributedDataParallel, torch.compile and checkpointing put into it."""
    return re.sub(r"(?<![^./])(module|_orig_mod|_checkpoint_wrapped_module)\.", "", name)
