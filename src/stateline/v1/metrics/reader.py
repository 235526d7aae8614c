"""The classes of `LLM.get_metrics`, where vLLM's programs import them from."""

from stateline.outputs import Counter, Gauge, Metric, Vector

__all__ = ["Counter", "Gauge", "Metric", "Vector"]
