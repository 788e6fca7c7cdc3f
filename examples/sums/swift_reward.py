from swift.rewards import ORM, orms
from task import compute_score


class Sums(ORM):
    def __call__(self, completions, total, **_):
        return [compute_score(*pair) for pair in zip(completions, total, strict=True)]


orms["sums"] = Sums
