"""`stateline verify`: tells wrong results from rounding errors. Start at verification.py."""
