/* The towers of a trained network, for scoring. Their weights are arranged once, beforehand.
 *
 * A row's result depends neither on its place in the batch nor on the threads. layers/frozen_mlp.py
 * and cin/context.py call this.
 */
#include <stdint.h>

#include "tile.h"

#define DEPTH 64   /* bits of a mask. So many rows of a panel stay in the first cache */
#define VECTORS 10 /* the most in a panel */
#define BLOCK 128  /* rows that go through all the layers together */
#define EACH(v, count) _Pragma("GCC unroll 10") for (int v = 0; v < (count); v++)

/* `units` is a multiple of LANES. The weights come in panels of VECTORS vectors of units, or fewer
 * in the last, each with a row for every input. */
typedef struct { long inputs, units; const float *weights, *bias; } layer;

typedef struct {
    long depth, widest, units;
    const layer *layers;
    const uint64_t *shared, *own; /* masks of the inputs that all rows have in common, and the rest */
    const float *head;
} mlp;

typedef int32_t bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Adds the inputs that each row's mask names, times a panel, to `from`. The steps are by row. */
static inline __attribute__((always_inline)) void add_rows(
    float *out, long out_step, const float *from, long from_step, const float *x, long x_step,
    const uint64_t *masks, long mask_step, long rows, const vec *panel, int width) {
    for (; rows--; out += out_step, from += from_step, x += x_step, masks += mask_step) {
        vec sum[VECTORS];
        EACH(v, width) sum[v] = ((const vec *)from)[v];
        for (uint64_t mask = *masks; mask; mask &= mask - 1) {
            long k = __builtin_ctzll(mask);
            const vec *weights = panel + k * width;
            __asm__("" : "+r"(weights)); /* or GCC indexes every load from the panel's start */
            EACH(v, width) sum[v] += x[k] * weights[v];
        }
        EACH(v, width) ((vec *)out)[v] = sum[v];
    }
}

/* out = bias + x times the weights. With a `mask_step` of 0, all rows have the same masks. */
static void affine(float *out, const layer *l, const float *bias, const float *x, long x_step,
                   const uint64_t *masks, long mask_step, long rows) {
    for (long unit = 0; unit < l->units; unit += VECTORS * LANES) {
        long width = least(VECTORS, (l->units - unit) / LANES);
        for (long k = 0; k < l->inputs; k += DEPTH) {
            if (k && !mask_step && !masks[k / DEPTH]) continue;
            const vec *panel = (const vec *)(l->weights + unit * l->inputs) + k * width;
#define CASE(n) case n: add_rows(out + unit, l->units, (k ? out : bias) + unit, k ? l->units : 0, x + k, \
                                 x_step, masks + k / DEPTH, mask_step, rows, panel, n); break;
            switch (width) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) }
        }
    }
}

static inline uint64_t mask_of(bits is_set) {
#if LANES == 8
    return __builtin_ia32_movmskps256((vec)is_set);
#else
    uint32_t mask = 0;
    _Pragma("omp simd reduction(| : mask)") for (int i = 0; i < LANES; i++) mask |= is_set[i] & 1 << i;
    return mask;
#endif
}

/* Marks the units of one row that ReLU leaves, among them any NaN. The others are never read. */
static void find_active(uint64_t *masks, const float *row, long units) {
    for (long first = 0; first < units; first += DEPTH) {
        uint64_t mask = 0;
        for (long k = first; k < least(first + DEPTH, units); k += LANES)
            mask |= mask_of(~(*(const vec *)(row + k) <= 0)) << (k - first);
        *masks++ = mask;
    }
}

static void finish_row(const mlp *m, const float *row, float *out, long r, int gives_logits) {
    if (!gives_logits) {
        _Pragma("omp simd") for (long k = 0; k < m->units; k++) out[r * m->units + k] = row[k] <= 0 ? 0 : row[k];
        return;
    }
    vec sums = {0};
    for (long k = 0; k < m->units; k += LANES) {
        vec some = *(const vec *)(row + k);
        sums += (vec)((bits)some & ~(some <= 0)) * *(const vec *)(m->head + k);
    }
    out[r] = 0;
    for (int i = 0; i < LANES; i++) out[r] += sums[i];
}

/* Runs ReLU layers on row-major x. `out` gets the last hidden vectors, or their products with the
 * head. Returns 1 if memory ran out. */
int run_mlp(const mlp *m, const float *x, long rows, long threads, long gives_logits, float *out) {
    long blocks = padded(rows, BLOCK) / BLOCK, most = least(rows, BLOCK), inputs = m->layers->inputs;
    long words = padded(m->widest, DEPTH) / DEPTH, size = most * m->widest;
    int failed = 0;
#pragma omp parallel for num_threads(threads) reduction(| : failed) if (threads > 1)
    for (long t = 0; t < threads; t++) {
        float *bias = aligned_alloc(64, padded(4 * (m->widest + 2 * size) + 8 * most * words, 64));
        if (!bias) { failed = 1; continue; }
        uint64_t *masks = (uint64_t *)(bias + m->widest + 2 * size);
        affine(bias, m->layers, m->layers->bias, x, 0, m->shared, 0, 1);
        for (long block = blocks * t / threads; block < blocks * (t + 1) / threads; block++) {
            long first = block * BLOCK, count = least(BLOCK, rows - first);
            float *hidden = bias + m->widest, *next = hidden + size;
            const layer *l = m->layers;
            affine(hidden, l, bias, x + first * inputs, inputs, m->own, 0, count);
            for (; l + 1 < m->layers + m->depth; l++) {
                for (long r = 0; r < count; r++) find_active(masks + r * words, hidden + r * l->units, l->units);
                affine(next, l + 1, l[1].bias, hidden, l->units, masks, words, count);
                float *spare = hidden;
                hidden = next, next = spare;
            }
            for (long r = 0; r < count; r++) finish_row(m, hidden + r * l->units, out, first + r, gives_logits);
        }
        free(bias);
    }
    return failed;
}

/* A cubic in each of the D coordinates of m fields and the constant 1. `order` lists the fields that
 * all rows share, of which the first is the constant, and then the others. The coefficients are
 * those of i <= j <= k in that order. */
typedef struct { long m, dim, shared; const long *order; const float *coefficients; } cubic;

#define GROUP 4 /* vectors of rows that are evaluated together */
typedef struct { vec of[GROUP]; } group;

/* Puts the shared values into the cubic, with a coordinate in each lane. `left` gets a constant, and
 * for each own field j its linear term and then its quadratic ones. Returns the terms that remain. */
static const float *substitute(const cubic *c, const row *x, row *left) {
    const float *w = c->coefficients;
    long n = c->m + 1, s = c->shared;
    for (long i = 0; i < s; i++) {
        row *own = left + 1;
        for (long j = i; j < s; j++) {
            row both = {x[i].lo * x[j].lo, x[i].hi * x[j].hi}, sum = {0}, *linear = left + 1;
            for (long k = j; k < s; k++, w++) sum.lo += *w * x[k].lo, sum.hi += *w * x[k].hi;
            left->lo += both.lo * sum.lo, left->hi += both.hi * sum.hi;
            for (long k = s; k < n; linear += 1 + n - k++, w++) linear->lo += *w * both.lo, linear->hi += *w * both.hi;
        }
        for (long j = s; j < n; j++) {
            own++;
            for (long k = j; k < n; k++, own++, w++) own->lo += *w * x[i].lo, own->hi += *w * x[i].hi;
        }
    }
    return w;
}

/* Adds what is left of one coordinate's cubic to `total`, by Horner's rule. Two values of j share
 * each load of x. */
static void add_own_terms(group *total, const group *x, long own, const float *left, const float *w) {
    for (long i = 0; i < own; i++) {
        group outer, inner, next;
        left += WIDTH;
        EACH(v, GROUP) outer.of[v] = (vec){0} + *left;
        for (long j = i; j < own; j += 2) {
            left += WIDTH;
            EACH(v, GROUP) inner.of[v] = *left + *w * x[j].of[v];
            w++;
            if (j + 1 < own) {
                long rest = own - j - 1;
                left += WIDTH;
                EACH(v, GROUP) next.of[v] = (vec){0} + *left;
                for (long k = j + 1; k < own; k++, w++) EACH(v, GROUP) {
                    vec value = x[k].of[v];
                    inner.of[v] += w[0] * value, next.of[v] += w[rest] * value;
                }
                w += rest;
                EACH(v, GROUP) outer.of[v] += next.of[v] * x[j + 1].of[v];
            }
            EACH(v, GROUP) outer.of[v] += inner.of[v] * x[j].of[v];
        }
        EACH(v, GROUP) total->of[v] += outer.of[v] * x[i].of[v];
    }
}

/* Sums the cubic over the coordinates of x, which is (rows, m, D). Returns 1 if memory ran out. */
int run_cubic(const cubic *c, const float *x, long rows, float *out) {
    long own = c->m + 1 - c->shared, terms = 1 + own + own * (own + 1) / 2, lanes = GROUP * LANES;
    row *shared = aligned_alloc(sizeof(row), (c->shared + terms) * sizeof(row) + WIDTH * own * sizeof(group));
    if (!shared) return 1;
    row *left = shared + c->shared;
    group *columns = (group *)(left + terms);
    memset(out, 0, rows * sizeof(float));
    for (long start = 0; start < c->dim; start += WIDTH) {
        long count = least(WIDTH, c->dim - start);
        memset(shared, 0, (c->shared + terms) * sizeof(row));
        shared->lo += 1, shared->hi += 1;
        for (long i = 1; i < c->shared; i++) memcpy(shared + i, x + c->order[i] * c->dim + start, 4 * count);
        const float *remaining = substitute(c, shared, left);
        for (long first = 0; first < rows; first += lanes) {
            group total = {0};
            for (long r = 0; r < lanes; r++)
                for (long j = 0; j < own; j++) {
                    const float *values = x + (least(first + r, rows - 1) * c->m + c->order[c->shared + j]) * c->dim + start;
                    for (long d = 0; d < count; d++) ((float *)(columns + d * own + j))[r] = values[d];
                }
            for (long d = 0; d < count; d++) {
                EACH(v, GROUP) total.of[v] += ((float *)left)[d];
                add_own_terms(&total, columns + d * own, own, (float *)left + d, remaining);
            }
            for (long r = first; r < least(first + lanes, rows); r++) out[r] += ((float *)&total)[r - first];
        }
    }
    free(shared);
    return 0;
}
