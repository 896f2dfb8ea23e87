/* out = a times b, where most of a is zero, as after a ReLU. layers/sparse.py calls this.
 *
 * a is (rows, inner), with any strides. b is (inner, columns), and out is row-major. Each row of a
 * has a mask of its values that are not zero, for each DEPTH of them. A row of out is summed in
 * registers, a panel of columns at a time, from the rows of b that its mask names. The order of a sum
 * does not depend on the threads.
 */
#include <stdint.h>

#include "tile.h"

#define DEPTH 64    /* bits of a mask. So many rows of a panel stay in the first cache */
#define VECTORS 10  /* the most in a panel */
#define AHEAD 2     /* rows of a that are fetched early */
#define BLOCK 512   /* rows of out that share a panel once it is in that cache */

typedef struct {
    long rows, inner, columns, threads, a_row, a_inner, b_inner, b_column;
    const float *a, *b, *bias;
    uint64_t *masks; /* (inner / DEPTH, rows) */
    float *out;
} job;

typedef int32_t bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static uint64_t mask_of(const float *values, long count, long step) {
    uint64_t mask = 0;
    for (long k = 0; k < count; k++) mask |= (uint64_t)(values[k * step] != 0) << k;
    return mask;
}

/* Of 32 values side by side. */
static uint32_t mask_along(const float *values) {
    bits found = {0}, bit;
    for (int lane = 0; lane < LANES; lane++) bit[lane] = 1 << lane;
    _Pragma("GCC unroll 8") for (int k = 0; k < 32; k += LANES)
        found |= (*(const vec *)(values + k) != 0) & (bit << k);
    uint32_t mask = 0;
    _Pragma("GCC unroll 16") for (int lane = 0; lane < LANES; lane++) mask |= found[lane];
    return mask;
}

/* Of LANES rows that lie side by side. */
static void masks_across(uint64_t *masks, const float *values, long step) {
    bits low = {0}, high = {0};
    for (int k = 0; k < 32; k++) {
        low |= (*(const vec *)(values + k * step) != 0) & (int32_t)(1u << k);
        high |= (*(const vec *)(values + (k + 32) * step) != 0) & (int32_t)(1u << k);
    }
    for (int lane = 0; lane < LANES; lane++)
        masks[lane] = (uint32_t)low[lane] | (uint64_t)high[lane] << 32;
}

/* Fills the masks, and returns how many values are not zero. */
long find_values(const job *j) {
    long count = 0;
#pragma omp parallel for num_threads(j->threads) reduction(+ : count)
    for (long first = 0; first < j->rows; first += DEPTH)
        for (long k = 0; k < j->inner; k += DEPTH) {
            uint64_t *masks = j->masks + k / DEPTH * j->rows;
            long depth = least(DEPTH, j->inner - k), last = least(first + DEPTH, j->rows);
            for (long r = first; r < last;) {
                const float *a = j->a + r * j->a_row + k * j->a_inner;
                if (depth == DEPTH && j->a_inner == 1)
                    masks[r++] = mask_along(a) | (uint64_t)mask_along(a + 32) << 32;
                else if (depth == DEPTH && j->a_row == 1 && r + LANES <= last)
                    masks_across(masks + r, a, j->a_inner), r += LANES;
                else masks[r++] = mask_of(a, depth, j->a_inner);
            }
            for (long r = first; r < last; r++) count += __builtin_popcountll(masks[r]);
        }
    return count;
}

/* Adds a panel's share to `count` rows of sums, each `width` vectors long. */
static inline __attribute__((always_inline)) void add_rows(const job *j, vec *sums, const float *a,
                                                           const uint64_t *masks, long count,
                                                           const vec *panel, int width) {
    long across = j->a_row, along = j->a_inner;
    for (long r = 0; r < count; r++, sums += width, a += across) {
        vec sum[VECTORS];
        if (along == 1)
            _Pragma("GCC unroll 5") for (int k = 0; k <= DEPTH; k += 16)
                __builtin_prefetch(a + AHEAD * across + k);
        else
            _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++)
                __builtin_prefetch(a + 16 + (r % 16 * 4 + k) * along);
        _Pragma("GCC unroll 10") for (int v = 0; v < width; v++) sum[v] = sums[v];
        for (uint64_t mask = masks[r]; mask; mask &= mask - 1) {
            long k = __builtin_ctzll(mask);
            const vec *b = panel + k * width;
            float value = a[k * along];
            _Pragma("GCC unroll 10") for (int v = 0; v < width; v++) sum[v] += value * b[v];
        }
        _Pragma("GCC unroll 10") for (int v = 0; v < width; v++) sums[v] = sum[v];
    }
}

static void pack(const job *j, float *panel, long k, long column, long columns, long width) {
    for (long i = k; i < least(k + DEPTH, j->inner); i++, panel += width * LANES) {
        const float *b = j->b + i * j->b_inner + column * j->b_column;
        if (j->b_column == 1) memcpy(panel, b, columns * sizeof(float));
        else for (long c = 0; c < columns; c++) panel[c] = b[c * j->b_column];
        for (long c = columns; c < width * LANES; c++) panel[c] = 0;
    }
}

/* One block of rows, in one panel of columns. */
static void multiply_block(const job *j, vec *sums, vec *panel, long first, long count, long column,
                           long width) {
    long columns = least(width * LANES, j->columns - column);
    memset(sums, 0, count * width * sizeof(vec));
    for (long r = 0; j->bias && r < count; r++)
        memcpy(sums + r * width, j->bias + column, columns * sizeof(float));
    for (long k = 0; k < j->inner; k += DEPTH) {
        const float *a = j->a + first * j->a_row + k * j->a_inner;
        const uint64_t *masks = j->masks + k / DEPTH * j->rows + first;
        pack(j, (float *)panel, k, column, columns, width);
#define CASE(n) case n: add_rows(j, sums, a, masks, count, panel, n); break;
        switch (width) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10)
        }
    }
    for (long r = 0; r < count; r++)
        memcpy(j->out + (first + r) * j->columns + column, sums + r * width, columns * sizeof(float));
}

/* After find_values. Returns 1 if memory ran out. */
int multiply(const job *j) {
    long vectors = padded(j->columns, LANES) / LANES, panels = padded(vectors, VECTORS) / VECTORS;
    long blocks = padded(j->rows, BLOCK) / BLOCK;
    int failed = 0;
#pragma omp parallel num_threads(j->threads) reduction(| : failed)
    {
        vec *own = aligned_alloc(sizeof(row), (DEPTH + BLOCK) * VECTORS * sizeof(vec));
        failed = !own;
#pragma omp for
        for (long part = 0; part < blocks * panels; part++) {
            long first = part / panels * BLOCK, p = part % panels;
            long from = vectors * p / panels, to = vectors * (p + 1) / panels;
            if (own)
                multiply_block(j, own + DEPTH * VECTORS, own, first, least(BLOCK, j->rows - first),
                               from * LANES, to - from);
        }
        free(own);
    }
    return failed;
}
