"""The ways in which a run departs from its script."""
