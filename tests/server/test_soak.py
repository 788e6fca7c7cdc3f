"""Beam searches from five clients at once, among hang-ups and bad requests, in a small pool."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from tests.server.harness import added_up

REQUESTS_PER_CLIENT = int(os.environ.get("JAXSERVE_SOAK_REQUESTS", "30"))


def test_every_valid_search_is_answered_and_every_page_comes_back(tight):
    rng = random.Random(0)
    searches = [
        dict(
            prompt=[rng.randrange(8, 384) for _ in range(rng.randint(1, 40))],
            use_beam_search=True,
            n=rng.randint(2, 4),
            max_tokens=rng.randint(1, 12),
            return_token_ids=True,
        )
        for _ in range(12)
    ]
    alone = [tight.ok("/v1/completions", **search)["choices"] for search in searches]

    def client(seed):
        rng = random.Random(seed)
        for _ in range(REQUESTS_PER_CLIENT):
            which, stream = rng.randrange(len(searches)), rng.random() < 0.5
            body = searches[which] | {"stream": stream}
            if rng.random() < 0.1:
                bad = rng.choice([{"prompt": [384]}, {"n": 0}, {"n": 16, "max_tokens": 99}])
                assert tight.ask("/v1/completions", body | bad)[0] == 400
            if rng.random() < 0.2:
                leaver = tight.send("/v1/completions", body)
                for _ in range(rng.randrange(4)):  # leaves at all stages of the request
                    tight.ok("/health")
                leaver.close()
            reply = tight.ok("/v1/completions", **body)
            assert (added_up(reply) if stream else reply["choices"]) == alone[which]

    before = tight.metrics()["num_preemptions_total"]
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(client, range(5)))
    assert tight.metrics()["num_preemptions_total"] > before
    tight.wait_until_empty()
    # Nor was any place in the queue lost.
    assert len(tight.ok("/v1/completions", prompt="a", n=64, max_tokens=1)["choices"]) == 64
