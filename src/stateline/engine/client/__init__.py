"""How a frontend reaches the engine, in this process or in another."""
