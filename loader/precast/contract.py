"""How to launch a record: its signature, its parameter block and its geometry."""

from collections.abc import Mapping
from dataclasses import dataclass

from precast import expressions
from precast.expressions import Expression
from precast.fields import Fields
from precast.records import Record
from precast.signature import Arg, Signature, is_static

# What a record may list in `requires`. A record that lists anything else is never launched.
FEATURES = frozenset({"launcher-1", "shapes", "clusters", "cooperative", "dependent-launch"})

MAX_THREADS = 1024


@dataclass(frozen=True)
class Parameter:
    """One parameter of the compiled code, as the fields that fill it."""

    fields: tuple[tuple[Expression, str], ...]  # each a value and its `struct` code

    @classmethod
    def of(cls, kind: str, arg: Arg | None) -> "Parameter":
        """Raises `ValueError` when there is no such parameter."""
        if kind == "null":
            return cls(((0, "Q"),))
        if kind == "value" and arg:
            return cls(((arg.name, "Q" if arg.is_pointer else arg.dtype.code),))
        if kind == "tensor" and arg and arg.shape is not None:
            sizes = [(size, "i") for size in arg.shape if isinstance(size, str)]
            steps = [(expressions.product(f), "q") for f in arg.stride_factors if not is_static(f)]
            return cls(((arg.name, "Q"), *sizes, *steps))
        raise ValueError(f"no parameter of kind {kind!r} can be made from {arg and arg.name!r}")


@dataclass(frozen=True)
class Contract:
    entry: str
    signature: Signature
    parameters: tuple[Parameter, ...]
    constants: Mapping[str, int]
    grid: tuple[Expression, ...]  # three, as is `block`; a launcher works out its own
    block: tuple[Expression, ...]
    shared: Expression
    static_shared: int
    cluster: int  # blocks in a cluster, along x; the grid counts clusters
    cooperative: bool
    dependent_launch: bool

    @property
    def geometry(self) -> tuple[Expression, ...]:
        return (*self.grid, *self.block, self.shared)

    @classmethod
    def of(cls, record: Record) -> "Contract":
        fields = record.fields
        signature = Signature(tuple(Arg.parse(item) for item in fields.children("args")))
        if problem := signature.problem():
            fields.fail(problem)
        constants = {k: int(v) for k, v in record.constants.items() if isinstance(v, int)}
        known = signature.integer_names | constants.keys() | {"sm_count"}
        launch = fields.child("launch")
        if not record.launchers:
            launch.get("grid", str)
            launch.get("block", str)
        return cls(
            entry=fields.get("entry", str),
            signature=signature,
            parameters=tuple(_parameter(p, signature) for p in fields.children("parameters")),
            constants=constants,
            grid=_expressions(launch, "grid", known, (1, 1, 1)),
            block=_expressions(launch, "block", known, (1, 1, 1)),
            shared=_expressions(launch, "shared", known, (0,))[0],
            static_shared=fields.child("resources").count("static_shared", 0),
            cluster=launch.count("cluster", 1, least=1),
            cooperative=launch.get("cooperative", bool, False),
            dependent_launch=launch.get("dependent_launch", bool, False),
        )


def _parameter(fields: Fields, signature: Signature) -> Parameter:
    arg = signature.by_name.get(fields.get("arg", str, ""))
    try:
        return Parameter.of(fields.get("kind", str, "value"), arg)
    except ValueError as error:
        fields.fail(str(error))


def _expressions(
    launch: Fields, key: str, known: set[str], default: tuple[int, ...]
) -> tuple[Expression, ...]:
    text = launch.optional(key, str)
    try:
        parts = () if text is None else expressions.parse(text)
    except ValueError as error:
        launch.fail(f"{key}: {error}")
    if len(parts) > len(default):
        launch.fail(f"{key} has {len(parts)} dimensions")
    if unknown := {name for part in parts for name in expressions.names(part)} - known:
        launch.fail(f"{key} uses the unknown name {min(unknown)!r}")
    return (*parts, *default[len(parts) :])
