// AMX's instructions in plain C, from Intel's manual. Whatever would fault on a processor is counted instead.
#include <stdint.h>
#include <string.h>

static _Thread_local struct {
    int configured;
    uint16_t bytes[8];
    uint8_t rows[8];
    uint8_t data[8][16][64];
} tiles;
static int permitted;
int amx_faults;

int64_t amx_syscall(int64_t number, int64_t code, int64_t component) {
    permitted = number == 158 && code == 0x1023 && component == 18;
    return permitted ? 0 : -1;
}

static int usable(int tile) {
    int fine = permitted && tiles.configured && tile >= 0 && tile < 8 && tiles.rows[tile];
    amx_faults += !fine;
    return fine;
}

void amx_ldtilecfg(const uint8_t *config) {
    memset(&tiles, 0, sizeof tiles);
    memcpy(tiles.bytes, config + 16, 16);
    memcpy(tiles.rows, config + 48, 8);
    int fine = config[0] == 1;
    for (int i = 1; i < 64; i++) fine &= !config[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56);
    for (int i = 0; i < 8; i++) fine &= tiles.bytes[i] <= 64 && tiles.rows[i] <= 16;
    tiles.configured = fine;
}

void amx_tilerelease(void) { tiles.configured = 0; }

void amx_tilezero(int tile) {
    if (usable(tile)) memset(tiles.data[tile], 0, sizeof tiles.data[tile]);
}

void amx_tileloadd64(int tile, const uint8_t *start, int64_t stride) {
    if (!usable(tile)) return;
    for (int i = 0; i < tiles.rows[tile]; i++) memcpy(tiles.data[tile][i], start + i * stride, tiles.bytes[tile]);
}

void amx_tileloaddt164(int tile, const uint8_t *start, int64_t stride) { amx_tileloadd64(tile, start, stride); }

void amx_tilestored64(int tile, uint8_t *start, int64_t stride) {
    if (!usable(tile)) return;
    for (int i = 0; i < tiles.rows[tile]; i++) memcpy(start + i * stride, tiles.data[tile][i], tiles.bytes[tile]);
}

static int fit(int c, int a, int b) {
    int fine = usable(c) && usable(a) && usable(b) && c != a && c != b && a != b && tiles.rows[c] == tiles.rows[a] &&
               tiles.bytes[c] == tiles.bytes[b] && tiles.bytes[a] == 4 * tiles.rows[b];
    amx_faults += !fine;
    return fine;
}

static float from_bfloat16(uint16_t bits) {
    uint32_t word = bits & 0x7f80 ? (uint32_t)bits << 16 : 0;  // a subnormal counts as zero
    float value;
    memcpy(&value, &word, 4);
    return value;
}

#define PRODUCT(name, Sum, Left, Right, widen)                                                     \
    void amx_##name(int c, int a, int b) {                                                         \
        enum { GROUP = 4 / sizeof(Left) };                                                         \
        if (!fit(c, a, b)) return;                                                                 \
        Sum(*sums)[16] = (void *)tiles.data[c];                                                    \
        Left(*left)[16][GROUP] = (void *)tiles.data[a];                                            \
        Right(*right)[16][GROUP] = (void *)tiles.data[b];                                          \
        for (int m = 0; m < tiles.rows[c]; m++)                                                    \
            for (int k = 0; k < tiles.rows[b]; k++)                                                \
                for (int n = 0; n < tiles.bytes[c] / 4; n++)                                       \
                    for (int i = 0; i < GROUP; i++) sums[m][n] += widen(left[m][k][i]) * widen(right[k][n][i]); \
    }

PRODUCT(tdpbf16ps, float, uint16_t, uint16_t, from_bfloat16)
PRODUCT(tdpbssd, uint32_t, int8_t, int8_t, (int))
PRODUCT(tdpbsud, uint32_t, int8_t, uint8_t, (int))
PRODUCT(tdpbusd, uint32_t, uint8_t, int8_t, (int))
PRODUCT(tdpbuud, uint32_t, uint8_t, uint8_t, (int))
