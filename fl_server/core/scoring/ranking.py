"""Which evaluated version is the best, when evaluations cover different amounts of test data.

Scores are never adjusted. Two are compared only if their numbers of samples are close. A larger
evaluation replaces the best at once. A smaller one is passed over, until smaller ones have gone on
for so long that the fleet must have shrunk: the smaller they are, the longer that takes.
"""

import math
from collections.abc import Iterable

from fl_server.core.records import Version
from fl_server.core.scoring.criterion import Criterion

COMPARABLE = 0.9  # The smaller evaluation's samples, as a share of the larger's.


def comparable(one: Version, other: Version, criterion: Criterion) -> bool:
    """Returns whether two versions were scored on about as many of the samples that decide."""
    if criterion.is_validated(one) != criterion.is_validated(other):
        return False
    fewer, more = sorted((criterion.samples(one), criterion.samples(other)))
    return fewer >= COMPARABLE * more


def _evaluations_until_lasting(samples: int, expected: int) -> int:
    """Returns how many small evaluations in a row show that the fleet has shrunk.

    That is 5 for down to half the expected samples, and 2 more for each further halving.
    """
    return 3 + 2 * math.ceil(math.log2(expected / max(samples, 1)))


class Ranking:
    """Finds the best of versions that are added oldest first.

    Nothing here is stored, since the history gives the same result again.
    """

    def __init__(self, criterion: Criterion) -> None:
        self.criterion = criterion
        self._start_again()

    def _start_again(self) -> None:
        self.best: Version | None = None
        self.unimproved = 0  # Evaluations that counted, since the best.
        # The best version at each of up to three sizes: the best's, the largest and the latest.
        self.leaders: list[Version] = []
        self._small_in_a_row = 0
        self._any_counted = False

    def add(self, version: Version) -> bool:
        """Ranks a version. Returns whether it has a score that counts toward patience.

        Once a version has validation scores, test scores rank no more.
        """
        criterion, samples = self.criterion, self.criterion.samples
        merit = criterion.merit(version)
        if merit is None:
            return False
        if self.best and criterion.is_validated(self.best) != criterion.is_validated(version):
            if criterion.is_validated(self.best):
                return False
            self._start_again()
        counts = self._counts(version)
        previous_best = self.best
        # The rival is the leader so far among evaluations of about this size.
        rival = next((v for v in self.leaders if comparable(version, v, criterion)), None)
        rival_merit = (criterion.merit(rival) or 0.0) if rival else -math.inf
        leader = rival if rival and rival_merit > merit else version
        rivals_best = rival is not None and rival is previous_best
        is_larger = previous_best is None or samples(version) > samples(previous_best)
        if counts or rivals_best or is_larger:
            self.best = leader
        if rivals_best and merit <= rival_merit:
            if counts:
                self.unimproved += 1
        elif self.best is leader:
            self.unimproved = 0
        assert self.best
        others = [other for other in self.leaders if other is not rival]
        largest = max([leader, *others], key=samples)
        by_number = {each.number: each for each in (self.best, largest, leader)}
        self.leaders = list(by_number.values())
        return counts

    def _counts(self, version: Version) -> bool:
        """Returns whether a score is on enough samples, and keeps count of those that are not."""
        scores = self.criterion.scores(version)
        expected = self.criterion.samples(self.best) if self.best else 0
        if not self._any_counted:  # The first evaluations may be the small ones.
            expected = max(expected, scores.held)
        if scores.samples < COMPARABLE * expected:
            self._small_in_a_row += 1
            if self._small_in_a_row < _evaluations_until_lasting(scores.samples, expected):
                return False
        self._small_in_a_row, self._any_counted = 0, True
        return True


def best(versions: Iterable[Version], criterion: Criterion) -> Version | None:
    """Returns the best of versions that are given oldest first, or None if none has a score."""
    ranking = Ranking(criterion)
    for version in versions:
        ranking.add(version)
    return ranking.best


def stand_ins(top: Version, versions: Iterable[Version], criterion: Criterion) -> list[Version]:
    """Returns the kept versions whose scores are comparable with that of `top`, best first."""
    kept = (v for v in versions if not v.retired and v.serving is not None)
    ranked = (v for v in kept if criterion.merit(v) is not None)
    rivals = (v for v in ranked if comparable(v, top, criterion))
    return sorted(rivals, key=lambda v: (criterion.merit(v), v.number), reverse=True)
