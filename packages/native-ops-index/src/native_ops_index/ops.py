"""The table of ops. `import torch` loads this module."""

from native_core.kit import table
from native_core.kit.table import Op

_FLOATS = "float32", "bfloat16", "float16", "float64"
_INTEGERS = "uint8", "int8", "int16", "int32", "int64"
_ANY = *_FLOATS, *_INTEGERS, "bool"
_SUMMED = *_FLOATS, "int32", "int64"

_ALONE, _WITH_OUT = ("default",), ("default", "out")
_EMBEDDING = "torch.nn.functional.embedding", "torch.nn.Embedding"
_BAG = "torch.nn.functional.embedding_bag", "torch.nn.EmbeddingBag"
_PUT = "torch.index_put", "torch.index_put_"

# An op's plan, overloads, dtypes and further names. `x[i] = v` and `index_put` call
# `_index_put_impl_`, and an embedding calls `index_select`.
_GATHERS = {
    "index_select": ("gather:index_select", _WITH_OUT, _ANY, _EMBEDDING),
    "gather": ("gather:gather", _WITH_OUT, _ANY, ("torch.take_along_dim",)),
    "index": ("gather:index", ("Tensor", "Tensor_out"), _ANY, ()),
    "_embedding_bag": ("bags:embedding_bag", _ALONE, _FLOATS[:3], _BAG),
    "_embedding_bag_forward_only": ("bags:embedding_bag", _ALONE, _FLOATS[:3], _BAG),
    "roll": ("rotate:roll", _ALONE, _ANY, ()),
    "flip": ("rotate:flip", _ALONE, _ANY, ("torch.fliplr", "torch.flipud")),
}
_SCATTERS = {
    "index_add": ("scatter:index_add", _WITH_OUT, _SUMMED, ()),
    "index_add_": ("scatter:index_add", _ALONE, _SUMMED, ()),
    "scatter_add": ("scatter:scatter_add", _WITH_OUT, _SUMMED, ()),
    "scatter_add_": ("scatter:scatter_add", _ALONE, _SUMMED, ()),
    "scatter_reduce": ("scatter:scatter_reduce", ("two", "two_out"), _SUMMED, ()),
    "scatter_reduce_": ("scatter:scatter_reduce", ("two",), _SUMMED, ()),
    "scatter": ("scatter:scatter", ("src", "value", "src_out", "value_out"), _ANY, ()),
    "scatter_": ("scatter:scatter", ("src", "value"), _ANY, ()),
    "index_copy": ("scatter:index_copy", _WITH_OUT, _ANY, ()),
    "index_copy_": ("scatter:index_copy", _ALONE, _ANY, ()),
    "_index_put_impl_": ("scatter:index_put", _ALONE, _ANY, _PUT),
    "embedding_dense_backward": ("embedding:embedding_backward", _ALONE, _FLOATS, _EMBEDDING),
    "_embedding_bag_dense_backward": ("embedding:bag_backward", _ALONE, _FLOATS[:3], _BAG),
    "bincount": ("bincount:bincount", _ALONE, _INTEGERS, ()),
}
_KEPT = "index_add", "scatter_add", "embedding_dense_backward"

# `native-ops warm` covers the workloads, and these. A tensor of indices stands for any values.
_IDS = "x.new_empty({}, dtype=torch.int64)".format
_ROWS, _EACH = _IDS("len(x)"), _IDS("x.shape")
_WARM = [
    *(
        ((count, width), f"aten._index_put_impl_(x.new_empty(9, {width}), [{_ROWS}], x, True)")
        for count, width in ((1000, 64), (4096, 64), (8192, 2), (1 << 16, 1), (1 << 21, 47))
    ),
    ((1 << 16, 64), f"x.index_copy(0, {_ROWS}, x), x[{_ROWS}], x[{_ROWS}, {_ROWS}]"),
    (
        (1 << 16,),
        f"x.scatter(0, {_EACH}, x), x.gather(0, {_EACH}), x[:, None, None][:9, {_EACH}, {_EACH}]",
    ),
    (
        (1 << 16,),
        f"x.bool().scatter(0, {_EACH}, x.bool()), {_EACH}.scatter_add(0, {_EACH}, {_EACH})",
    ),
    ((4096, 4096), f"x.scatter(1, {_EACH}, x), x.gather(1, {_EACH})"),
]

OPS = [
    Op(
        name,
        plan={"cutedsl": f"native_ops_index.plan.{plan}"},
        overloads=overloads,
        dtypes=dtypes,
        # Other ops have no such bound: a small table can give a large result, and deterministic
        # mode wants every scatter.
        smallest=1 << 16 if name in ("roll", "flip") else 0,
        check=f"native_ops_index.check:{plan.partition(':')[2]}",
        warm=_WARM if name == "index_add" else (),
        variants={"cutedsl": "native_ops_index.variants:variants"},
        needs_gate=True,
        keeps={"cutedsl": "native_ops_index.worth:keeps"} if name in _KEPT else {},
        aliases=(*names, family, "indexing", "native-ops-index"),
    )
    for family, ops in (("gathers", _GATHERS), ("scatters", _SCATTERS))
    for name, (plan, overloads, dtypes, names) in ops.items()
]


def register() -> None:
    table.register(OPS)
