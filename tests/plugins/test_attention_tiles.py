"""The order of the attention kernels' tiles. It is plain C++, so it runs here without a GPU."""

import shutil
import subprocess
from importlib.resources import files

import pytest

PROGRAM = """
#include <cstdio>
#define DEVICE
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
template <int BATCHES, int SECTION, bool ZIGZAG> struct Tile {
  static constexpr int PACKS = 2, PACKED = 3, TILE_ROWS = 16, LAST_IS_LONGEST = true;
  static int batch_count() { return BATCHES; }
  static int row_tiles() { return 4; }
  int batch, first_head, first_row;
  LOCATE
};
template <class Tile> void print(int batches) {
  for (int index = 0; index < batches * 8; ++index) {
    Tile tile;
    tile.locate(index);
    printf("%d,%d,%d ", tile.batch, tile.first_head, tile.first_row);
  }
  puts("");
}
int main() {
  print<Tile<7, 1, true>>(7), print<Tile<7, 3, true>>(7), print<Tile<7, 4, false>>(7), print<Tile<7, 7, true>>(7);
}
"""


def test_every_tile_comes_once_and_the_last_is_a_short_one(tmp_path):
    compiler = shutil.which("g++") or pytest.skip("needs g++")
    source = (files("tunespace_attention.gpu") / "cuda" / "tiles.cuh").read_text()
    start = source.index("DEVICE void locate")
    (tmp_path / "order.cc").write_text(PROGRAM.replace("LOCATE", source[start : source.index("\n  }\n", start) + 4]))
    subprocess.run([compiler, "-std=c++17", "order.cc", "-o", "order"], cwd=tmp_path, check=True)
    orders = subprocess.run([tmp_path / "order"], capture_output=True, text=True, check=True).stdout.splitlines()
    every = sorted(f"{batch},{head},{row}" for batch in range(7) for head in (0, 3) for row in (0, 16, 32, 48))
    assert [sorted(order.split()) for order in orders] == [every] * 4
    assert [order.split()[-1] for order in orders] == ["6,3,0"] * 4
