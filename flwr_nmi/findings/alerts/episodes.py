"""Alert once for a lasting condition, and notice when it is over."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_CALM = 0.7  # of the lower threshold: the gap keeps a borderline case from flickering
_CALM_TURNS = 3
_ESCALATION = 2.0


@dataclass(frozen=True)
class Thresholds:
    """The surprise that opens an episode. One unlucky round of SGD is common, and two are not."""

    at_once: float
    if_repeated: float


@dataclass(frozen=True)
class Episode:
    since: int
    surprises: tuple[float, ...]  # of the last few turns


@dataclass(frozen=True)
class Episodes:
    """One kind of alert: whose is open, and who came close last time, in which round."""

    open: Mapping[str, Episode] = field(default_factory=dict)
    doubted: Mapping[str, int] = field(default_factory=dict)

    def __contains__(self, name: object) -> bool:
        return name in self.open or name in self.doubted


def update_episodes(
    before: Episodes, number: int, surprises: Mapping[str, float], needed: Thresholds
) -> tuple[Episodes, list[str]]:
    """The episodes after round `number`, and whose opened in it, the most surprising first."""
    episodes, doubted, opened = dict(before.open), dict(before.doubted), []
    for name, surprise in surprises.items():
        episode, doubted_since = episodes.get(name), doubted.pop(name, None)
        threshold = needed.at_once if doubted_since is None else needed.if_repeated
        if episode and not _escalates(episode, surprise, needed):
            latest = (*episode.surprises, surprise)[-_CALM_TURNS:]
            episodes[name] = replace(episode, surprises=latest)
            if max(latest) < _CALM * needed.if_repeated:
                del episodes[name]
        elif surprise > threshold:
            episodes[name] = Episode(doubted_since or number, (surprise,))
            opened.append(name)
        elif surprise > needed.if_repeated:
            doubted[name] = number
    return Episodes(episodes, doubted), sorted(opened, key=surprises.__getitem__, reverse=True)


def _escalates(episode: Episode, surprise: float, needed: Thresholds) -> bool:
    """A mild episode must not hide a grave fault that comes on top of it."""
    return surprise > max(needed.at_once, _ESCALATION * max(episode.surprises))
