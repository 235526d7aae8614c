"""Standard workloads, timed through the public interface and set beside computed limits."""
