from hypothesis import given
from hypothesis import strategies as st
from tvm import te, tirx

from tunespace.workloads.fingerprint import fingerprint as raw_fingerprint
from tunespace.workloads.sources import load_workload


def product(names="ABC", index="int32", k=8, term=lambda x, y: x * y, dtype="float32", transposed=False):
    eight, depth = tirx.const(8, index), tirx.const(k, index)
    a, b = te.placeholder((eight, depth), dtype, names[0]), te.placeholder((depth, eight), dtype, names[1])
    r = te.reduce_axis((tirx.const(0, index), depth))
    c = te.compute((eight, eight), lambda i, j: te.sum(term(a[i, r], b[j, r] if transposed else b[r, j]), r), names[2])
    return te.create_prim_func([a, b, c])


def fingerprint(func):
    return load_workload(func).fingerprint


def test_names_attributes_and_index_width_do_not_count():
    variants = [product("XYZ"), product(index="int64"), product().with_attr("op_pattern", 4), "matmul:8x8x8:f32"]
    assert {fingerprint(x) for x in variants} == {fingerprint(product())}


def test_every_change_of_meaning_counts():
    variants = [
        product(),
        product(k=9),
        product(transposed=True),
        product(dtype="float16"),
        product(term=lambda x, y: x + y),
        product(term=lambda x, y: x * y * 2.0),
        product(term=lambda x, y: x * y * 2.000001),
        product(dtype="int32"),
        product(dtype="int32", term=lambda x, y: (x.astype("int64") * y.astype("int64") >> 31).astype("int32")),
        product(dtype="int32", term=lambda x, y: x * y >> 31),
        "matmul:8x8x8:f32+relu",
    ]
    assert len({fingerprint(x) for x in variants}) == len(variants)


def test_stores_can_rely_on_its_value():
    assert fingerprint("dense:8x16x32:f16+bias+gelu") == "fae07247c160cfc4daabbf9570287a6f"


TREES = st.recursive(
    st.sampled_from(["x", "y", "mirrored"]),
    lambda x: (
        st.tuples(st.sampled_from(["Sub", "Div", "Max"]), x, x) | st.tuples(st.just("Mul"), x, st.sampled_from([2, 3]))
    ),
    max_leaves=5,
)


def elementwise(tree, names):
    buffers = [tirx.decl_buffer((8,), "float32", name, layout=None) for name in names[:3]]
    i = tirx.Var(names[3], "int32")

    def value(node):
        if isinstance(node, tuple):
            return getattr(tirx, node[0])(value(node[1]), value(node[2]))
        leaves = {"x": buffers[0][i], "y": buffers[1][i], "mirrored": buffers[0][7 - i]}
        return leaves[node] if isinstance(node, str) else tirx.const(node, "float32")

    store = tirx.BufferStore(buffers[2], value(tree), [i])
    return raw_fingerprint(tirx.PrimFunc(buffers, tirx.For(i, 0, 8, tirx.ForKind.SERIAL, store)))


@given(TREES, TREES, st.permutations("abcd"))
def test_two_functions_share_a_fingerprint_only_if_they_differ_in_names_alone(first, second, names):
    assert elementwise(first, "abcd") == elementwise(first, names)
    assert (elementwise(first, "abcd") == elementwise(second, names)) == (first == second)
