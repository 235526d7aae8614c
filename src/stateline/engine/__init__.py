"""The step loop and the scheduler."""
