"""The suite for checkpointers."""

from replaystore.testing._checkpointer.faults import FaultTests
from replaystore.testing._checkpointer.round_trips import RoundTripTests


class CheckpointerSuite(RoundTripTests, FaultTests):
    """Give it the fixture `checkpointer`: a registered name, or a mapping with `type`.

    A checkpoint may be a folder or a single file. If its name matters, such as "run.h5",
    override the fixture `checkpoint_name`.
    """
