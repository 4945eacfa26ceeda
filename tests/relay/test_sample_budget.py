"""The samples of many calls share a bounded memory, and the busy ones get most of it."""

from otel_sandbox._diagnosis.failure import digest
from otel_sandbox._diagnosis.output_sample import OutputSample
from otel_sandbox._relay.output.budgets import MAX_SAMPLED, SampleBudget

STEPS = b"".join(b"step %d of the build is done\n" % n for n in range(5000))
ERRORS = b"".join(
    b"a.c:%d: error: no\nlink failed\nx not found\n" % n + STEPS[:2800] for n in range(9)
)


def written(budget, *texts):
    sample = OutputSample()
    for stream, text in texts:
        sample.add(stream, text + b"\n")
        budget.count(sample)
    return sample


def held(sample):
    return sum(len(run[3]) for run in sample.kept().runs)


def test_calls_that_wrote_early_and_then_wait_give_up_their_share():
    budget = SampleBudget()
    texts = ("stdout", STEPS), ("stderr", ERRORS), ("stderr", STEPS + b"the end")
    samples = [written(budget, *texts) for _ in range(250)]
    assert MAX_SAMPLED // 4 < sum(map(held, samples)) <= MAX_SAMPLED
    found = digest(samples[0].kept()).key_lines
    assert "a.c:0: error: no" in found and found.endswith("the end")


def test_neither_quiet_calls_nor_ended_ones_take_from_a_busy_one():
    budget = SampleBudget()
    for _ in range(2000):
        written(budget, ("stdout", b"started"))
    for _ in range(100):
        budget.forget(written(budget, ("stdout", STEPS)))
    assert held(written(budget, ("stdout", STEPS))) == len(STEPS) + 1
