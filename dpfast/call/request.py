"""One call, read and cut: all that both ways of running it start from."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from ..inputs import Arguments
from ..lanes import Modes
from ..options import Options
from ..plan import Plan
from ..replicas import ModuleSnapshot


@dataclasses.dataclass(frozen=True)
class Request:
    """With `is_turned`, the rows are on another axis than the user's `dim`, since the watch found time on that one."""

    snapshot: ModuleSnapshot
    method: str
    options: Options
    arguments: Arguments
    modes: Modes
    plan: Plan
    costs: list[float] | None
    is_turned: bool

    @property
    def kind(self) -> Hashable:
        """What sets it apart from other calls with arguments of the same form."""
        options = self.options
        joins = repr(options.out_dims), options.scalars, repr(options.pad_value)
        return self.method, self.is_turned, options.micro_batch, joins

    @property
    def joining(self) -> Options:
        """The options for the output. Ops on shards would unpack a checkpoint in many threads."""
        gathers = self.modes.checkpointed or len(self.options.devices) == 1
        return dataclasses.replace(self.options, outputs="gathered") if gathers else self.options
