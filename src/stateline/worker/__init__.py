"""Runs the scheduler's steps on one device. Start reading at `ModelRunner`."""
