"""Which contexts are paused."""

from collections.abc import Container, Mapping
from itertools import count

from banditstream_schemas import Bandit, InvalidEvent
from banditstream_schemas.coercion import read_event_fields
from banditstream_schemas.keys import ContextPath, get_context_path


def get_pause_path(bandit: Bandit, context: Mapping[str, str]) -> ContextPath:
    """The subtree that a pause or resume covers. InvalidEvent if it names a crossed level."""
    for level in context:
        if level in bandit.all_levels and level not in bandit.levels:
            levels = ", ".join(bandit.levels) or "none"
            raise InvalidEvent(
                f"`{level}` is a crossed level; pause and resume act only on `levels` ({levels})"
            )
    return get_context_path(bandit, read_event_fields({"context": dict(context)})["context"])


class Pauses:
    """Rules that pause or resume a subtree. Of those that cover a context, the latest applies."""

    def __init__(self) -> None:
        self._rules: dict[tuple[str, ContextPath], tuple[int, bool]] = {}
        self._bandits_with_rules: set[str] = set()
        self._sequence = count()
        self.suspended_bandits: Container[str] = ()
        """These are paused whatever the rules say."""

    def set_paused(self, bandit: str, path: ContextPath, *, paused: bool) -> None:
        self._rules[bandit, path] = (next(self._sequence), paused)
        self._bandits_with_rules.add(bandit)

    def has_rules(self, bandit: str) -> bool:
        return bandit in self.suspended_bandits or bandit in self._bandits_with_rules

    def is_paused(self, bandit: str, path: ContextPath) -> bool:
        if bandit in self.suspended_bandits:
            return True
        ancestors = ((bandit, path[:depth]) for depth in range(len(path) + 1))
        return max(self._rules.get(subtree, (-1, False)) for subtree in ancestors)[1]

    def list_rules(self) -> list[tuple[str, ContextPath, bool]]:
        """The arguments of `set_paused`, from the first rule to the last."""
        rules = sorted(self._rules.items(), key=lambda rule: rule[1])
        return [(*subtree, paused) for subtree, (_, paused) in rules]

    def list_paused(self) -> list[tuple[str, ContextPath]]:
        """The subtrees that were paused and not resumed since as a whole."""
        return [key for key, (_, paused) in self._rules.items() if paused and self.is_paused(*key)]

    def list_resumed(self) -> list[tuple[str, ContextPath]]:
        """The subtrees that are not paused although their parent is."""
        return [
            (bandit, path)
            for bandit, path in self._rules
            if self.is_paused(bandit, path[:-1]) and not self.is_paused(bandit, path)
        ]
