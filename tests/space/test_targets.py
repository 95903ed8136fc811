import pytest
import tvm

import tunespace as ts
from tunespace.space.registry import installed
from tunespace.space.targets import find_target, target_names


def find(given):
    return find_target(given, installed())


@pytest.mark.parametrize(
    ("name", "sm", "shared_kib"),
    [
        ("nvidia-h100", 90, 227),
        ("nvidia-h200", 90, 227),
        ("nvidia-a100", 80, 163),
        ("nvidia-l4", 89, 99),
        ("geforce-rtx-3070", 86, 99),
        ("geforce-rtx-4090", 89, 99),
        ("geforce-rtx-5090", 120, 99),
    ],
)
def test_cards_have_their_true_shared_memory(name, sm, shared_kib):
    target = find(f"nvidia/{name}")
    assert (target.name, target.sm, target.max_shared_bytes) == (f"nvidia/{name}", sm, shared_kib * 1024)
    assert target.max_static_shared_bytes == 48 * 1024


@pytest.mark.parametrize(
    "spelling",
    [
        "CUDA  --arch SM_80",
        '{"kind": "cuda", "arch": "sm_80"}',
        {"Kind": "CUDA", "arch": "sm_80", "max_threads_per_block": "1024"},
        tvm.target.Target({"kind": "cuda", "arch": "sm_80"}),
    ],
)
def test_spellings_of_one_target_have_one_identity(spelling):
    assert find(spelling).key == find("cuda -arch=sm_80").key


def test_a_target_file_may_have_a_byte_order_mark(tmp_path):
    (tmp_path / "card.JSON").write_text('{"tag": "nvidia/nvidia-l4",\r\n"multiprocessors": "7"}', "utf-16")
    target = find(tmp_path / "card.JSON")
    assert (target.sm, target.cores) == (89, 7)


def test_old_llvm_flags_are_read():
    target = find("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -num-cores 4 -mattr=+avx2,-avx512f")
    assert (target.cores, target.vector_bits) == (4, 256)


def test_host_runs_here():
    space = ts.resolve("host")
    assert isinstance(space.backend.device_name(space.target), str)


def test_tvms_tags_keep_their_names():
    assert find("nvidia/nvidia-t4").sm == 75
    assert find("aws/cpu/c5.4xlarge").name == "aws/cpu/c5.4xlarge"
    assert {"host", "cuda", "apple/m1-gpu", "nvidia/nvidia-h200"} <= target_names(installed()).keys()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nvidia/h-100", 'did you mean "nvidia/nvidia-h100"'),
        ("cuda -arhc=sm_80", 'did you mean "arch"'),
        ("cuda -arch=ampere", "should look like sm_80"),
        ("llvm -mcpu=pentium9", 'no processor "pentium9"'),
        ("llvm -num-cores=0", "positive whole number"),
        ('{"kind": "cuda"', "not valid JSON"),
        ('{"arch": "sm_80"}', 'needs a "kind" or a "tag"'),
        ('{"kind": "cudda"}', 'did you mean "cuda"'),
    ],
)
def test_a_bad_target_names_the_cause(given, message):
    with pytest.raises(ts.TunespaceError, match=message):
        find(given)
