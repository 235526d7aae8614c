"""The plain data that crosses between frontend, engine and workers, and its serialization."""
