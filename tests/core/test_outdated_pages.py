"""Pages that outlive an update of the weights stay with the sequences that had them."""

from hypothesis import settings
from hypothesis.stateful import invariant, rule

from tests.core import fake, test_stateful


class Machine(test_stateful.Machine):
    outdated = frozenset()  # leases

    @rule()
    def update_the_weights(self):
        self.engine.drain()
        self.scheduler.outdate_pages()
        self.outdated = {seq.lease for seq in self.scheduler.running}

    @invariant()
    def all_is_accounted_for(self):
        super().all_is_accounted_for()
        old = {page for lease in self.outdated for page in lease.pages}
        assert not any(page in self.scheduler.pool.cache for page in old)
        for seq in self.scheduler.running:
            if seq.lease and seq.lease not in self.outdated:
                assert old.isdisjoint(seq.lease.pages)


TestOutdatedPages = Machine.TestCase
TestOutdatedPages.settings = settings(test_stateful.TestPagesAndScheduler.settings)


def test_later_samples_of_a_prompt_do_not_fork_an_outdated_one():
    engine = fake.FakeEngine()
    prompt = engine.prompt([1] * 10)
    (old,) = engine.add(prompt, 40, stop_ids=()).sequences
    engine.step(overlap=False)
    engine.scheduler.outdate_pages()
    for _ in range(2):  # The first leads the prompt anew, and has no heir when it ends.
        later = engine.add(prompt, 2, stop_ids=())
        engine.step(overlap=False)
        assert set(old.lease.pages).isdisjoint(later.sequences[0].lease.pages)
        while not later.finished:
            engine.step(overlap=False)
