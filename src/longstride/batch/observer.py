"""What a job tells of its progress."""

from longstride.batch.output import Tally
from longstride.batch.survey import Survey


class Observer:
    """Is told how a job goes. This one does nothing with that."""

    def noted(self, message: str) -> None:
        """Reports something about how the input is read, which its owner may not expect."""

    def surveyed(self, survey: Survey, tally: Tally) -> None:
        """Reports that the job is sound. `tally` is kept up to date from here on."""

    def started(self) -> None:
        """Reports that the model is loaded. A job with nothing left to do never starts."""

    def advanced(self, tokens: int) -> None:
        """Reports, often, the number of tokens generated in this run, or read by an encoder."""

    def failed(self, line: int, message: str) -> None:
        """Reports a request that has got an error record."""
