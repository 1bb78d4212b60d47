"""The runs of `diff_call`: two functions or modules on the same arguments."""
