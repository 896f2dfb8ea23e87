/* out = a times b, where most of a is zero, as after a ReLU. layers/sparse.py calls this.
 *
 * a is (rows, inner), with any strides. b is (inner, columns), and out is row-major. Each row of a
 * has a mask of the values that count, for each DEPTH of them. Those values are first gathered, in the
 * order of their use. A row of out is then summed in registers, a panel of columns at a time, from the
 * rows of b that its mask names. The order of a sum does not depend on the threads.
 */
#include <stdint.h>

#include "tile.h"

#define DEPTH 64    /* bits of a mask. So many rows of a panel stay in the first cache */
#define VECTORS 10  /* the most in a panel */
#define AHEAD 8     /* rows of a that are fetched early */
#define BLOCK 512   /* rows of out that share a panel once it is in that cache */

typedef struct {
    long rows, inner, columns, threads, a_row, a_inner, b_inner, b_column, rectifies;
    double scale; /* of a's values */
    float *a;
    const float *b, *bias;
    const int32_t *kept;          /* by dropout: 1 or 0 for each value of a */
    uint64_t *masks, *transposed; /* (inner / DEPTH, rows) and (rows / DEPTH, inner) */
    float *values, *totals, *out; /* a's gathered values, and their sum for each mask */
} job;

typedef int32_t bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Of up to 32 values side by side. With `rectifies`, they first go through ReLU and dropout. */
static inline __attribute__((always_inline)) uint32_t mask_of(float *values, const int32_t *kept,
                                                              long count, int rectifies, float scale) {
    bits found = {0}, bit;
    uint32_t mask = 0;
    int k = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) bit[lane] = 1 << lane;
    UNROLLED for (; k + LANES <= count; k += LANES) {
        vec some = *(vec *)(values + k);
        if (rectifies) some = (vec)((bits)some & ~(some <= 0)); /* a NaN stays */
        if (kept) some *= __builtin_convertvector(*(const bits *)(kept + k), vec) * scale;
        if (rectifies) *(vec *)(values + k) = some;
        found |= (some != 0) & (bit << k);
    }
    for (; k < count; k++) {
        if (rectifies) values[k] = (values[k] <= 0 ? 0 : values[k]) * (kept ? kept[k] * scale : 1);
        mask |= (uint32_t)(values[k] != 0) << k;
    }
    _Pragma("omp simd reduction(| : mask)") for (int lane = 0; lane < LANES; lane++) mask |= found[lane];
    return mask;
}

/* Fills the masks of a row-major a, and returns how many values are not zero. */
long find_values(const job *j) {
    long count = 0;
#pragma omp parallel for num_threads(j->threads) reduction(+ : count)
    for (long r = 0; r < j->rows; r++) {
        long inner = j->inner, rows = j->rows, rectifies = j->rectifies;
        float *a = j->a + r * inner, scale = j->scale;
        const int32_t *kept = j->kept ? j->kept + r * inner : 0;
        uint64_t *masks = j->masks + r, mask = 0;
        for (long k = 0; k < inner; k += 32) {
            const int32_t *some = kept ? kept + k : 0;
            uint64_t half = k + 32 <= inner ? mask_of(a + k, some, 32, rectifies, scale)
                                            : mask_of(a + k, some, inner - k, rectifies, scale);
            masks[k / DEPTH * rows] = mask = k % DEPTH ? mask | half << 32 : half;
            count += __builtin_popcount(half);
        }
    }
    return count;
}

/* Gives the masks of a's transpose, by exchanging ever smaller blocks of each square of bits. */
int transpose(const job *j) {
    for (long first = 0; first < j->rows; first += DEPTH)
        for (long k = 0; k < j->inner; k += DEPTH) {
            uint64_t square[DEPTH] = {0}, low = 0xFFFFFFFF;
            memcpy(square, j->masks + k / DEPTH * j->rows + first, least(DEPTH, j->rows - first) * 8);
            for (int size = 32; size; size /= 2, low ^= low << size)
                for (int r = 0; r < DEPTH; r = (r + size + 1) & ~size) {
                    uint64_t differing = (square[r] >> size ^ square[r + size]) & low;
                    square[r] ^= differing << size, square[r + size] ^= differing;
                }
            memcpy(j->transposed + first / DEPTH * j->inner + k, square, least(DEPTH, j->inner - k) * 8);
        }
    return 0;
}

/* Gathers the values of one block of rows, for DEPTH of the inner axis from k on. */
static void gather(const job *j, long first, long k) {
    long across = j->a_row, along = j->a_inner, at = k / DEPTH * j->rows + first;
    const float *a = j->a + first * across + k * along;
    float *to = j->values + at * DEPTH, scale = j->scale;
    for (long r = 0, count = least(BLOCK, j->rows - first); r < count; r++, a += across) {
        UNROLLED for (int i = 0; i < 4; i++)
            __builtin_prefetch(along == 1 ? a + AHEAD * across + 16 * i + 15
                                          : a + 32 + (r % 16 * 4 + i) * along);
        float total = 0;
        for (uint64_t mask = j->masks[at + r]; mask; mask &= mask - 1)
            total += *to++ = scale * a[__builtin_ctzll(mask) * along];
        j->totals[at + r] = total;
    }
}

/* Rows that will soon be needed, of which one is fetched in each turn of `add_rows`. */
typedef struct { const float *at; long step, count; } upcoming;

/* Adds a panel's share to `count` rows of sums, each `width` vectors long. */
static inline __attribute__((always_inline)) void add_rows(vec *sums, const float *values,
                                                           const uint64_t *masks, long count,
                                                           const vec *panel, upcoming next, int width) {
    for (long r = 0; r < count; r++, sums += width) {
        if (r < next.count)
            UNROLLED for (int c = 0; c <= width * LANES; c += 16)
                __builtin_prefetch(next.at + r * next.step + c, 0, 2);
        if (!masks[r]) continue;
        vec sum[VECTORS];
        _Pragma("GCC unroll 10") for (int v = 0; v < width; v++) sum[v] = sums[v];
        for (uint64_t mask = masks[r]; mask; mask &= mask - 1) {
            const vec *b = panel + __builtin_ctzll(mask) * width;
            float value = *values++;
            __asm__("" : "+r"(b)); /* or GCC indexes every load from the panel's start */
            _Pragma("GCC unroll 10") for (int v = 0; v < width; v++) sum[v] += value * b[v];
        }
        _Pragma("GCC unroll 10") for (int v = 0; v < width; v++) sums[v] = sum[v];
    }
}

static inline __attribute__((always_inline)) void copy(float *to, const float *from, long count) {
    long c = 0;
    for (; c + LANES <= count; c += LANES) *(vec *)(to + c) = *(const vec *)(from + c);
    for (; c < count; c++) to[c] = from[c];
}

static void pack(const job *j, float *panel, long k, long column, long columns, long width) {
    for (long i = k; i < least(k + DEPTH, j->inner); i++, panel += width * LANES) {
        const float *b = j->b + i * j->b_inner + column * j->b_column;
        ((vec *)panel)[width - 1] = (vec){0};
        if (j->b_column == 1) copy(panel, b, columns);
        else for (long c = 0; c < columns; c++) panel[c] = b[c * j->b_column];
    }
}

/* One block of rows, in one panel of columns. */
static void multiply_block(const job *j, vec *sums, vec *panel, long first, long count, long column,
                           long width) {
    long columns = least(width * LANES, j->columns - column);
    float *out = j->out + first * j->columns + column;
    memset(sums, 0, count * width * sizeof(vec));
    for (long r = 0; j->bias && r < count; r++)
        copy((float *)(sums + r * width), j->bias + column, columns);
    for (long k = 0; k < j->inner; k += DEPTH) {
        long at = k / DEPTH * j->rows + first;
        upcoming next = {out, j->columns, count};
        if (k + DEPTH < j->inner)
            next = (upcoming){j->b + (k + DEPTH) * j->b_inner + column, j->b_inner,
                              j->b_column == 1 ? DEPTH : 0};
        pack(j, (float *)panel, k, column, columns, width);
#define CASE(n) case n: add_rows(sums, j->values + at * DEPTH, j->masks + at, count, panel, next, n); break;
        switch (width) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10)
        }
    }
    for (long r = 0; r < count; r++) copy(out + r * j->columns, (float *)(sums + r * width), columns);
}

/* Takes only the values of a that the masks name. Returns 1 if memory ran out. */
int multiply(const job *j) {
    long vectors = padded(j->columns, LANES) / LANES, panels = padded(vectors, VECTORS) / VECTORS;
    long blocks = padded(j->rows, BLOCK) / BLOCK, depths = padded(j->inner, DEPTH) / DEPTH;
    int failed = 0;
#pragma omp parallel num_threads(j->threads) reduction(| : failed)
    {
        vec *own = aligned_alloc(sizeof(row), (DEPTH + BLOCK) * VECTORS * sizeof(vec));
        failed = !own;
#pragma omp for
        for (long part = 0; part < blocks * depths; part++)
            gather(j, part / depths * BLOCK, part % depths * DEPTH);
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
