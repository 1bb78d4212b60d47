"""Finds the rows that a leader has gathered, as for an expert, among those of a follower that takes them all."""

import torch

COLUMNS = 64  # that tell the rows apart
CHUNK = 1024
FURTHEST = 0.3  # of a row's distance from the mean, at which it is still the same row
NEAREST_OTHER = 0.02  # at which the distances can still be told apart


def places_among(gathered: torch.Tensor, own: torch.Tensor) -> torch.Tensor | None:
    """For each gathered row, its place. None unless each has one of its own, and no other comes near."""
    if not 0 < len(gathered) <= len(own) or len(own) < 2:
        return None
    with torch._C._DisableAutocast():
        own = own[:, :COLUMNS].float()
        mean = own.mean(0)
        own, found = own - mean, []
        for rows in (gathered[:, :COLUMNS].float() - mean).split(CHUNK):
            distances, places = torch.cdist(rows, own).topk(2, largest=False)
            (best, second), size = distances.T, rows.norm(dim=1)
            if not ((best <= FURTHEST * size) & (second > 2 * best + NEAREST_OTHER * size)).all():
                return None
            found.append(places[:, 0])
    places = torch.cat(found)
    return places if len(places.unique()) == len(places) else None
