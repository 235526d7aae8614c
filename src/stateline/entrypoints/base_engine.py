"""What the offline engine and the streaming one share."""

from typing import Generic, TypeVar

from stateline.config.arguments import Settings
from stateline.console import logger
from stateline.engine.client.core_client import EngineClient
from stateline.frontend.generation_config import chosen_generation_config
from stateline.frontend.input_processor import InputProcessor, eos_token_ids
from stateline.frontend.output_processor import OutputProcessor, ProcessedOutputs
from stateline.frontend.request_state import RequestState
from stateline.frontend.tokenization.tokenizer_files import check_draft_tokenizer, load_tokenizer
from stateline.loading.files import ModelFiles
from stateline.outputs import Metric
from stateline.protocol.engine_messages import EngineOutput

ClientT = TypeVar("ClientT", bound=EngineClient)


class BaseEngine(Generic[ClientT]):
    """A request's path: from `inputs`, through the engine's `client`, to `outputs`."""

    def __init__(self, settings: Settings, client: ClientT) -> None:
        self.config = config = settings.engine
        self.outputs = OutputProcessor()
        if settings.otlp_traces_endpoint:
            from stateline.entrypoints.tracing import RequestTracer  # it needs an extra

            self.outputs.listeners.append(RequestTracer(settings.otlp_traces_endpoint))
        self.files = files = ModelFiles.open(config.model, config.revision, config.download_dir)
        files.warn_of_unused_revision("revision", config.revision)
        # The tokenizer loads first, because the weights take far longer to fail.
        self.tokenizer = None if settings.skip_tokenizer_init else load_tokenizer(settings, files)
        generation_config = chosen_generation_config(settings, files)
        vocabulary = None
        if tokenizer := self.tokenizer:
            check_draft_tokenizer(config, tokenizer)
            size = tokenizer.backend.get_vocab_size()
            eos = eos_token_ids(config, files, generation_config, tokenizer, size)
            vocabulary = tokenizer.vocabulary(eos)
        for note in config.parallelism_notes():
            logger.info("%s", note)
        self.client = client
        self.facts = client.start(config, files, vocabulary)
        self.inputs = InputProcessor(settings, files, generation_config, tokenizer, self.facts)

    def metrics(self) -> list[Metric]:
        return self.outputs.metrics(self.files.name, self.client.stats())

    def submit(self, requests: list[RequestState], *, streamed: bool = False) -> None:
        """Queue one call's requests. They are `streamed` if they are read before they finish."""
        self.client.add_requests(self.inputs.engine_requests(requests, streamed=streamed))
        self.outputs.add(requests)

    def _process(self, outputs: list[EngineOutput]) -> ProcessedOutputs:
        processed = self.outputs.process(outputs)
        if processed.to_abort:
            self.client.abort(processed.to_abort)
        return processed
