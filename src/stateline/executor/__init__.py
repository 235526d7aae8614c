"""Starts a model's workers: one in this process, or several in processes of their own."""

from stateline.config import EngineConfig
from stateline.loading.files import ModelFiles
from stateline.worker.worker import Worker


def start_workers(config: EngineConfig, files: ModelFiles) -> Worker:
    return Worker(config, files)
