"""What a step does: its passes, cuts, draws and updates."""
