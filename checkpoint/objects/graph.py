"""The object graph of a TF2 checkpoint, as a reader gives it to users."""

from tffs.checkpoint.objects.keys import OBJECT_GRAPH_KEY, variable_key
from tffs.checkpoint.objects.names import Names
from tffs.checkpoint.objects.nodes import Graph

__all__ = ["OBJECT_GRAPH_KEY", "ObjectGraph", "variable_key"]


class ObjectGraph(Graph):
    """A TF2 checkpoint's graph of objects, which says what each key belongs to."""

    def variable_names(self) -> dict[str, str]:
        """Returns the readable name for each attribute's key, as `tffs inspect` prints it.

        A table's or an iterator's key is a prefix of its real keys.
        """
        keys = list(dict.fromkeys(attribute.checkpoint_key for attribute in self.attributes()))
        names = Names(keys, self, "")
        return {key: names.name_of(key) for key in keys}
