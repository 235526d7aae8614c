"""The outputs that have arrived from the engines, and that the frontend has yet to take."""

from stateline.protocol.engine_messages import EngineOutput


class OutputBacklog:
    """Joins each sequence's outputs, since the frontend pays for an output and not for a token.

    So the further it falls behind, the less each token costs it.
    """

    def __init__(self) -> None:
        self._outputs: list[EngineOutput] = []
        self._places: dict[int, int] = {}  # of each sequence's latest output

    def add(self, outputs: list[EngineOutput]) -> None:
        for new in outputs:
            place = self._places.get(new.sequence_id)
            # An error stays apart, since a stop string in the earlier tokens would outrank it.
            if place is None or new.error or self._outputs[place].error:
                self._places[new.sequence_id] = len(self._outputs)
                self._outputs.append(new)
                continue
            earlier, self._outputs[place] = self._outputs[place], new
            new.steps = sum(each.steps for each in (earlier, new) if each.token_ids)
            new.token_ids[:0] = earlier.token_ids
            new.logprobs[:0] = earlier.logprobs
            new.prompt_logprobs[:0] = earlier.prompt_logprobs

    def take(self) -> list[EngineOutput]:
        outputs, self._outputs = self._outputs, []
        self._places.clear()
        return outputs
