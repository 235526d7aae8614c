"""The imports that the fork server does once, for every process that `forking` starts."""

import gc
import sys
from importlib import import_module

sys.modules["torch"] = None  # as in the server, where transformers finds no torch
import_module("transformers.models.auto.tokenization_auto")
import_module("stateline.cli")
import_module("stateline.entrypoints.server.http.launcher")
del sys.modules["torch"]
import_module("stateline.engine.client.core_process")
gc.freeze()
