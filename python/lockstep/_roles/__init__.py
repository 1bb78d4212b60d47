"""What one run is for: to lead, to follow or to be timed."""
