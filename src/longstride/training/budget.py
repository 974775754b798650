"""A run's time, which carries over from one sitting to the next."""

from collections.abc import Callable


class Budget:
    def __init__(self, seconds: float, clock: Callable[[], float], spent_before: float) -> None:
        """Starts the count. `clock` gives the seconds since this sitting began."""
        self.seconds = seconds
        self._clock = clock
        self._spent_before = spent_before

    @property
    def spent(self) -> float:
        return self._spent_before + self._clock()
