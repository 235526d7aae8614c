"""Outputs that wait for the frontend are joined."""

from stateline.engine.client.backlog import OutputBacklog
from stateline.protocol.engine_messages import EngineOutput


def test_a_sequences_outputs_are_joined_in_order_and_an_error_stays_apart():
    backlog, failure = OutputBacklog(), EngineOutput.failed(1, "lost")
    backlog.add([EngineOutput(0, [], [], ["p1"], 1.0), EngineOutput(1, [7], [], [], 1.0)])
    backlog.add([EngineOutput(0, [5], ["t5"], ["p2"], 1.0), failure])
    backlog.add([EngineOutput(0, [6], ["t6"], [], 1.0, "stop", 6)])
    assert backlog.take() == [
        EngineOutput(0, [5, 6], ["t5", "t6"], ["p1", "p2"], 1.0, "stop", 6, steps=2),
        EngineOutput(1, [7], [], [], 1.0),
        failure,
    ]
    backlog.add([EngineOutput(1, [8], [], [], 1.0)])
    assert [output.token_ids for output in backlog.take()] == [[8]]


def test_a_joined_output_counts_the_steps_that_gave_it_tokens():
    backlog = OutputBacklog()
    for token_ids in ([], [1], [2, 3], [], [4]):
        backlog.add([EngineOutput(0, token_ids, [], [], 0.0)])
    assert [(it.token_ids, it.steps) for it in backlog.take()] == [([1, 2, 3, 4], 3)]
