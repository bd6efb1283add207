"""An attribute that is computed on first use, and is safe across a fork."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """Threads that race may each compute the value, and all get the first result.

        Python 3.11's holds one lock for all instances meanwhile. A child that is forked then waits
        for ever, and one slow request holds up every other file.
        """

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
