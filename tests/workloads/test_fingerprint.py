from tvm import te, tirx

from tunespace.workloads import load_workload


def product(names="ABC", index="int32", k=8, term=lambda x, y: x * y, dtype="float32", transposed=False):
    eight, depth = tirx.const(8, index), tirx.const(k, index)
    a, b = te.placeholder((eight, depth), dtype, names[0]), te.placeholder((depth, eight), dtype, names[1])
    r = te.reduce_axis((tirx.const(0, index), depth))
    c = te.compute((eight, eight), lambda i, j: te.sum(term(a[i, r], b[j, r] if transposed else b[r, j]), r), names[2])
    return te.create_prim_func([a, b, c])


def fingerprint(func):
    return load_workload(func).fingerprint


def test_names_attributes_and_index_width_do_not_count():
    variants = [
        product("XYZ"),
        product(index="int64"),
        product().with_attr("op_pattern", 4),
        "matmul:8x8x8:f32",
    ]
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
