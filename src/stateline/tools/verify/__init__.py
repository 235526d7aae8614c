"""`stateline verify`: tells an engine that is wrong from one that only rounds. Start at run.py."""
