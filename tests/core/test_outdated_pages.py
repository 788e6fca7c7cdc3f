"""Pages that outlive an update of the weights stay with the sequences that had them."""

from hypothesis import settings
from hypothesis.stateful import invariant, rule

from tests.core import test_stateful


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
