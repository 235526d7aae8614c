"""A `worker_extension_cls`, as trainers write them."""

import time

from safetensors.torch import load_file


class Trainer:
    def describe(self, greeting, *, tensor=None):
        return {"text": f"{greeting} {self.rank} {self.device}", "tensor": tensor}

    def receive(self, file, fail_after=None):
        for count, pair in enumerate(load_file(file).items()):
            if count == fail_after:
                raise ConnectionError("the trainer has gone")
            self.model_runner.model.load_weights([pair])

    def receive_on_the_first(self, file):
        if self.rank or self.setup.config.data_parallel_rank:
            raise FileNotFoundError("it is on another machine")
        self.receive(file)

    def give_an_object(self):
        return object()

    def give_a_tensor(self):
        return self.model.decoder.final_norm.weight.data

    def wait(self, seconds):
        time.sleep(seconds)

    def _private(self):
        raise AssertionError("nobody may call this by name")


class Clashing:
    def execute_model(self):
        pass
