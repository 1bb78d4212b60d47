"""Makes one batch of what ranks saw that did not each take other samples."""

from .._link.micro_batches import MicroBatch
from .._measure.digests import same_bits
from .passes import Seen


def without_twins(ranks: list[Seen], shards: int) -> list[Seen]:
    """Under tensor parallelism, several ranks take the same samples. If all are `shards` of the batch, equal inputs may
    still have other labels or noise."""
    kept: list[Seen] = []
    for seen in ranks:
        if not any(_are_twins(seen, other) and (shards < len(ranks) or seen.losses == other.losses) for other in kept):
            kept.append(seen)
    return kept


def _are_twins(seen: Seen, other: Seen) -> bool:
    if seen.stage != other.stage or not 0 < len(seen.micro_batches) == len(other.micro_batches):
        return False
    pairs = list(zip(seen.micro_batches, other.micro_batches, strict=True))
    inputs = [
        (own, two.tensors.get(key))
        for one, two in pairs
        for key, own in one.tensors.items()
        if key.startswith("input/")
    ]
    return bool(inputs) and all(same_bits(*pair) for pair in inputs)


def through_stages(ranks: list[Seen]) -> list[Seen]:
    """One for each pipeline, with the inputs of its first stage, and the outputs and losses of its last."""
    stages = [[seen for seen in ranks if seen.stage == stage] for stage in dict.fromkeys(seen.stage for seen in ranks)]
    if len(stages) < 2 or len({len(stage) for stage in stages}) > 1:
        return ranks
    for first, *later in zip(*stages, strict=True):
        for seen in later:
            if len(seen.micro_batches) != len(first.micro_batches):
                seen.micro_batches = [MicroBatch(training=True) for _ in first.micro_batches]
            for own, theirs in zip(first.micro_batches, seen.micro_batches, strict=True):
                own.tensors = {key: each for key, each in own.tensors.items() if key.startswith("input/")}
                own.tensors |= {key: each for key, each in theirs.tensors.items() if key.startswith("output/")}
                own.draws += theirs.draws
                own.digests += theirs.digests
                own.cuts |= theirs.cuts
            first.losses = seen.losses
            first.formats |= seen.formats
            first.draws += seen.draws
            first.keyed |= seen.keyed
            for flag in ("decides", "batch_norm", "unseen_noise", "unmatched_noise", "compiled"):
                setattr(first, flag, getattr(first, flag) or getattr(seen, flag))
    return stages[0]
