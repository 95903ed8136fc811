// A model of the chip that computes its values and counts its cycles.
//
// The control core issues instructions in order. It waits for the matrix unit, but not for a load: the DMA engine works
// through its queue meanwhile, and a multiplication waits only for the tiles that it reads.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TILE = 16 };
typedef float Tile[TILE][TILE];

// Cycles: to issue an instruction, to move a tile, until a moved tile arrives, to multiply two, and to store an element.
enum { ISSUE = 2, MOVE = 32, LATENCY = 100, MULTIPLY = 16, CONTROL_STORE = 2 };

// Each thread has a chip of its own, so that a program may call a library from several.
static _Thread_local Tile scratchpad[SCRATCHPAD_BYTES / sizeof(Tile)], accumulator[ACCUMULATOR_BYTES / sizeof(Tile)];
static _Thread_local int64_t now, dma_is_free, arrival[SCRATCHPAD_BYTES / sizeof(Tile)];

static int64_t later(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t slot(int64_t address, int64_t capacity, const char* memory) {
  if (address >= 0 && address % sizeof(Tile) == 0 && address + (int64_t)sizeof(Tile) <= capacity)
    return address / sizeof(Tile);
  fprintf(stderr, "no tile of the %s starts at address %lld\n", memory, (long long)address);
  abort();
}
#define OPERAND(address) slot(address, SCRATCHPAD_BYTES, "scratchpad")
#define TOTAL(address) accumulator[slot(address, ACCUMULATOR_BYTES, "accumulator")]

// Queue one transfer, and return when its last element will arrive.
static int64_t transfer(void) {
  now += ISSUE;
  dma_is_free = later(now, dma_is_free) + MOVE;
  return dma_is_free + LATENCY;
}

void npu_load(int64_t address, const float* rows, int64_t stride) {
  for (int i = 0; i < TILE; ++i) memcpy(scratchpad[OPERAND(address)][i], rows + i * stride, sizeof(float[TILE]));
  arrival[OPERAND(address)] = transfer();
}

void npu_store(int64_t address, float* rows, int64_t stride) {
  for (int i = 0; i < TILE; ++i) memcpy(rows + i * stride, TOTAL(address)[i], sizeof(float[TILE]));
  now = transfer() - LATENCY;  // the tile has left the accumulator, which may be written again
}

void npu_clear(int64_t address) {
  memset(TOTAL(address), 0, sizeof(Tile));
  now += ISSUE;
}

void npu_multiply(int64_t c, int64_t a, int64_t b, int64_t b_transposed) {
  float(*total)[TILE] = TOTAL(c), (*left)[TILE] = scratchpad[OPERAND(a)], (*right)[TILE] = scratchpad[OPERAND(b)];
  for (int i = 0; i < TILE; ++i)
    for (int k = 0; k < TILE; ++k)
      for (int j = 0; j < TILE; ++j) total[i][j] += left[i][k] * (b_transposed ? right[j][k] : right[k][j]);
  now = later(now + ISSUE, later(arrival[OPERAND(a)], arrival[OPERAND(b)])) + MULTIPLY;
}

void npu_control_work(int64_t elements) { now += elements * CONTROL_STORE; }

int64_t npu_cycles(void) { return now; }
