"""The engine in a process of its own, so that no other work delays a step."""
