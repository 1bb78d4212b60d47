"""The ways into torch: its patches, its hooks, and what differs for shards and CUDA graphs."""
