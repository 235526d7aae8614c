"""Programs around the engine: benchmarks, a check of accuracy, and a planner of capacity."""
