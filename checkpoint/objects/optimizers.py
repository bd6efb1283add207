"""Telling optimizer state and moving averages from the model. In doubt, it is the model's."""

import re
from collections.abc import Collection, Iterable

from tffs import errors
from tffs.checkpoint.objects.nodes import Graph, reachable

KERAS_WEIGHTS = "_trainable_variables"
"""A Keras 3 optimizer's list of the model's weights. Its lists of slots are in the same order."""
KERAS_STATE = "_variables"
"""A Keras 3 optimizer's list of all its own variables."""
KERAS_STEPS = "_iterations"
"""A Keras 3 optimizer's count of its steps."""

KERAS_FILE_SCOPE = "optimizer_weights"
"""Starts the name of each optimizer variable in a .keras or .h5 file."""

_TELLING_CHILDREN = (
    {"_trainable_variables_indices"},  # Keras 3
    {KERAS_STEPS, "_learning_rate"},
    {KERAS_STEPS, KERAS_STATE},
    {"base_optimizer", "loss_scale"},  # Keras 2's LossScaleOptimizer
    {"state", "param_groups"},  # PyTorch
    {"count", "mu", "nu"},  # optax
    {"hyperparams", "inner_state"},
)
_HYPERPARAMETERS = {
    *("iter", "learning_rate", "decay", "momentum", "rho", "beta_1", "beta_2", "loss_scale"),
    *("beta1_power", "beta2_power"),
}

# A TF1 slot is named after its optimizer, and subclasses add words: BERTAdam, LAMBOptimizer.
_KINDS = (
    "Adam|AdaMax|Nadam|Adagrad|Adadelta|Adafactor|AdaBelief|AdaBound|AMSGrad|Ftrl|RMSProp|RMSprop"
    "|Momentum|SGD|LAMB|LARS|Lion|Yogi|NovoGrad|PowerSign|AddSign"
)
_SLOT = re.compile(
    rf"(?=[A-Za-z]*(?:{_KINDS}|Optimizer))[A-Z][A-Za-z]*(?:_[0-9]+)?"
    r"|(?:adam|lamb|adafactor)_(?:m|v|vr|vc)"
)
_ADAFACTOR_SLOT = re.compile(r"(.+)_slot_(?:m|v|vr|vc)")
_COUNTER = re.compile(r"beta[12]_power(?:_[0-9]+)?")
_KERAS_SCOPE = re.compile(
    rf"(?:training(?:_[0-9]+)?/)?(?:Lazy|Proximal)?(?:{_KINDS})(?:W|ax|DA|Optimizer)?(?:_[0-9]+)?/"
)
_OPTIMIZER_NAME = re.compile(
    rf"(?i)\w*optimizer\w*|(?:\w+_)?(?:{_KINDS}|opt|AdamW|Muon|rms_prop)(?:_w)?(?:_[0-9]+)?"
)
_WHOLE_SCOPE = re.compile(rf"{KERAS_FILE_SCOPE}/|(?:.*/)?(?:opt_state|optimizer_state)/")
_KERAS_POSITION = re.compile(rf"{KERAS_FILE_SCOPE}/(?:.*/)?[0-9]+")
_OPTAX_SLOT = re.compile(r"(.*/)mu/(.+)")
_TORCH_GROUPS = re.compile(r"(|.*[./])param_groups(?:[./].*)?")
_TORCH_SLOT = re.compile(
    r"(|.*?[./])state[./](?:.+[./](?:exp_avg|exp_avg_sq|exp_inf|momentum_buffer|square_avg)"
    r"|[0-9]+[./](?:sum|step_size|ax|row_var|variance|prev_flat_grad))"
)
_MOVING_AVERAGE = re.compile(r"(.+?)/ExponentialMovingAverage(?:_[0-9]+)?(?:/biased|/local_step)?")
_DEBIASING = "/biased", "/local_step"


def optimizer_nodes(graph: Graph) -> set[int]:
    """Returns the optimizers beneath the root."""
    return {node_id for node_id in range(1, len(graph.nodes)) if is_optimizer(graph, node_id)}


def is_optimizer(graph: Graph, node_id: int) -> bool:
    """Recognises an optimizer by its structure, since users may give any object any name."""
    names = graph.edges[node_id].keys()
    if graph.nodes[node_id].slot_variables:
        return True
    return bool(names) and (
        any(telling <= names for telling in _TELLING_CHILDREN)
        or (len(names) > 1 and "iter" in names and names <= _HYPERPARAMETERS)
    )


def trained_nodes(graph: Graph, optimizers: Iterable[int]) -> set[int]:
    """Returns the variables that the optimizers update."""
    lists = set(filter(None, (graph.edges[one].get(KERAS_WEIGHTS) for one in optimizers)))
    listed = (graph.edges[weights].values() for weights in lists)
    return {slot.original_variable_node_id for slot in graph.slots}.union(*listed)


def state_nodes(graph: Graph, optimizers: Iterable[int], model: set[int]) -> set[int]:
    """Returns the nodes that only optimizers reach, apart from those of `model`."""
    starts = [*optimizers, *(slot.slot_variable_node_id for slot in graph.slots)]
    return reachable(starts, lambda n: () if n in model else graph.edges[n].values()).keys() - model


def state_by_name(names: Collection[str]) -> set[str]:
    """Returns the optimizer state among flat names. A slot counts only beside its variable."""
    known = set(names)
    leaves = {name.rpartition("/")[2] for name in known}
    slots = set(filter(_SLOT.fullmatch, leaves))
    counters = set(filter(_COUNTER.fullmatch, leaves))
    factored = set(filter(_ADAFACTOR_SLOT.fullmatch, leaves))

    state = set(filter(_KERAS_SCOPE.match, known)) | _torch_state(known) | _optax_state(known)
    state.update(name for name in known if "opt" in name and _WHOLE_SCOPE.match(name))
    for name in known if slots or counters or factored else ():
        scope, _, leaf = name.rpartition("/")
        if (
            leaf in counters
            or (leaf in slots and _variable_named(scope, known))
            or (leaf in factored and name.rpartition("_slot_")[0] in known)
        ):
            state.add(name)
    return state


def is_known_by_position(name: str) -> bool:
    """Whether it is an optimizer's variable in a Keras 3 file, which does not say whose slot it is.

    Freezing another layer puts that layer's slots in the same positions.
    """
    return bool(_KERAS_POSITION.fullmatch(name))


def names_an_optimizer(name: str) -> bool:
    """Whether Keras, or its user, would give this name to an optimizer."""
    return bool(_OPTIMIZER_NAME.fullmatch(name))


def moving_averages(names: Collection[str]) -> set[str]:
    """Returns the shadow copies that `tf.train.ExponentialMovingAverage` keeps of variables.

    An average of anything else, as in early batch normalization, is part of the model.
    """
    likely = [name for name in names if "/ExponentialMovingAverage" in name]
    known = set(names) if likely else set()
    matches = filter(None, map(_MOVING_AVERAGE.fullmatch, likely))
    return {match[0] for match in matches if _variable_named(match[1], known)}


def averaged_by_name(names: Collection[str]) -> dict[str, str]:
    """Returns the variable of each shadow copy that holds the average itself."""
    known = set(names)
    shadows = (name for name in moving_averages(names) if not name.endswith(_DEBIASING))
    return {name: _variable_named(name.rpartition("/")[0], known) for name in shadows}


def averaged_by_keras(graph: Graph, optimizer: int) -> list[tuple[int, int]]:
    """Returns each weight and its average, if this is a Keras 3 optimizer that has `use_ema`.

    An optimizer makes these in the order of its weights, and ends their names in `_average`.
    """

    def members(name: str) -> list[int]:
        edges = graph.members(optimizer, name)
        return [edges[str(at)] for at in range(len(edges)) if str(at) in edges]

    def is_average(node_id: int) -> bool:
        return any(one.full_name.endswith("_average") for one in graph.nodes[node_id].attributes)

    weights, averages = members(KERAS_WEIGHTS), list(filter(is_average, members(KERAS_STATE)))
    if averages and len(averages) != len(weights):
        cause = f"an optimizer has {len(averages)} averages for its {len(weights)} weights"
        raise errors.UnimplementedError(f"{cause}, so they cannot be paired")
    return list(zip(weights, averages, strict=False))


def _variable_named(scope: str, known: set[str]) -> str:
    """Returns "" if there is none. A slot's own scope may precede its variable's name."""
    while scope and scope not in known:
        scope = scope.partition("/")[2]
    return scope


def _optax_state(names: set[str]) -> set[str]:
    """Returns the moments and the count of each of optax's Adam states, under any name."""
    matches = filter(None, (_OPTAX_SLOT.fullmatch(name) for name in names if "/mu/" in name))
    scopes = {m[1] for m in matches if {f"{m[1]}nu/{m[2]}", m[1] + "count"} <= names}
    starts = tuple(scope + part for scope in scopes for part in ("mu/", "nu/"))
    counts = {scope + "count" for scope in scopes}
    return counts | {name for name in names if name.startswith(starts)} if scopes else set()


def _torch_state(names: set[str]) -> set[str]:
    """Returns the members of each PyTorch optimizer's `state_dict()`, flattened by any means."""
    matches = [_TORCH_GROUPS.fullmatch(name) for name in names if "param_groups" in name]
    matches += [_TORCH_SLOT.fullmatch(name) for name in names if "state" in name]
    scopes = {match[1] for match in matches if match}
    starts = tuple(
        scope + part for scope in scopes for part in ("state.", "state/", "param_groups")
    )
    return {name for name in names if name.startswith(starts)} if starts else set()
