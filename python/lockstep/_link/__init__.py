"""What passes between the runs, and between a run and the program."""
