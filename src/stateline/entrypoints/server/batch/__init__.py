"""`stateline run-batch`: answers a file of requests in OpenAI's batch format, and resumes."""

from stateline.entrypoints.server.batch.batch_runner import run_batch

__all__ = ["run_batch"]
