/* The cubics of a two-layer CIN, one for each task. moments.py explains it, and calls this.
 *
 * A vector holds one value of LANES rows, or of LANES columns for one task. The monomials
 * x[j] x[k] x[l] with j <= k <= l form a rectangle of cells for each k, whose two sides are padded to
 * even lengths. Each thread takes a fixed share of the rows and has its own sum of the coefficients'
 * gradient, as in cin.c.
 */
#include "tile.h"

#define PANELS 16 /* of LANES rows each, whose gradients are summed before the lanes are */
#if defined(__AVX__)
#define IN_REGISTER(value) __asm__("" : "+v"(value)) /* or GCC loads it again for each product */
#else
#define IN_REGISTER(value)
#endif

typedef struct {
    long n, threads, fields, dim, tasks, cells, x_row, x_field; /* only `cubic` reads the strides */
    const float *x, *coefficients, *grad; /* (n, fields, dim), (tasks, cells) and (n, tasks) */
    float *out, *grad_x, *grad_coefficients;
} job;

typedef struct { const vec *at; long across, along; } matrix;

static inline __attribute__((always_inline)) void lane_tile(vec *out, long stride, int mode, int rows,
                                                            matrix u, matrix v, long count) {
    vec lo[ROWS] = {0}, hi[ROWS] = {0};
    for (long c = 0; c < count; c++, u.at += u.along, v.at += v.along) {
        vec x = v.at[0], y = v.at[v.across];
        IN_REGISTER(x); IN_REGISTER(y);
        UNROLLED for (int i = 0; i < rows; i++) {
            vec factor = u.at[i * u.across];
            IN_REGISTER(factor);
            lo[i] += factor * x, hi[i] += factor * y;
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        if (mode & GAIN) lo[i] += out[i * stride], hi[i] += out[i * stride + 1];
        out[i * stride] = lo[i], out[i * stride + 1] = hi[i];
    }
}

/* In each lane, out[a][b] is the sum over c < count of u[a][c] * v[b][c]. Its sides are even. */
static inline __attribute__((always_inline)) void product(vec *out, long height, long width, int mode,
                                                          matrix u, matrix v, long count) {
    for (long a = 0; a < height; a += ROWS)
        for (long b = 0; b < width; b += 2) {
            matrix left = {u.at + a * u.across, u.across, u.along};
            matrix right = {v.at + b * v.across, v.across, v.along};
            vec *target = out + a * width + b;
            if (height - a >= 6) lane_tile(target, width, mode, 6, left, right, count);
            else if (height - a == 4) lane_tile(target, width, mode, 4, left, right, count);
            else lane_tile(target, width, mode, 2, left, right, count);
        }
}

/* Copies `count` rows of (height, width) between an array and a panel that has `stride` columns. */
static void exchange(vec *panel, long stride, float *array, long count, long height, long width,
                     int to_array) {
    for (long lane = 0; lane < count; lane++)
        for (long i = 0; i < height; i++)
            for (long d = 0; d < width; d++, array++) {
                float *value = (float *)(panel + i * stride + d) + lane;
                if (to_array) *array = *value;
                else *value = *array;
            }
}

/* A panel's part is `panel` vectors long: x, its gradient, and a vector for each task. */
typedef struct { long dim, field_values, panel; vec *pairs, *cells, *sums, *panels; } space;

static void apply_coefficients(const job *j, const float *weights, const vec *moments, long cells,
                               vec *out) {
    for (long t = 0; t < j->tasks; t++, weights += j->cells) {
        vec sum[4] = {0};
        for (long c = 0; c < cells; c += 4)
            UNROLLED for (int i = 0; i < 4; i++) sum[i] += weights[c + i] * moments[c + i];
        out[t] += sum[0] + sum[1] + (sum[2] + sum[3]);
    }
}

/* Adds to the coefficients' gradient, and replaces the moments with their own. */
static void differentiate(const job *j, const float *weights, vec *moments, long cells,
                          const vec *grad, vec *sums) {
    long tasks = j->tasks, stride = j->cells; /* a store to a `vec` would reload them */
    for (long c = 0; c < cells; c += 4) {
        const float *weight = weights + c;
        vec moment[4], slope[4] = {0};
        UNROLLED for (int i = 0; i < 4; i++) moment[i] = moments[c + i];
        for (long t = 0; t < tasks; t++, sums += 4, weight += stride) {
            vec of_task = grad[t];
            UNROLLED for (int i = 0; i < 4; i++) {
                slope[i] += weight[i] * of_task;
                sums[i] += moment[i] * of_task;
            }
        }
        UNROLLED for (int i = 0; i < 4; i++) moments[c + i] = slope[i];
    }
}

/* Adds the sum of each of four vectors' lanes to a float of `out`. */
static inline __attribute__((always_inline)) void add_lanes(float *out, const vec *in) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    four sum[4] = {0};
    UNROLLED for (int i = 0; i < 4; i++) {
        UNROLLED for (int part = 0; part < LANES / 4; part++) sum[i] += ((const four *)(in + i))[part];
        out[i] += sum[i][0] + sum[i][1] + (sum[i][2] + sum[i][3]);
    }
}

static void rectangle(const job *j, space s, vec *x, long k, const float *weights) {
    long dim = s.dim, later = j->fields - k, height = padded(k + 1, 2), width = padded(later, 2);
    vec *middle = x + k * dim, *grad_x = x + s.field_values, *tasks = grad_x + s.field_values;
    for (long l = 0; l < width; l++)
        for (long d = 0; d < dim; d++) s.pairs[l * dim + d] = middle[d] * middle[l * dim + d];
    product(s.cells, height, width, 0, (matrix){x, dim, 1}, (matrix){s.pairs, dim, 1}, j->dim);
    if (!j->grad) {
        apply_coefficients(j, weights, s.cells, height * width, tasks);
        return;
    }
    differentiate(j, weights, s.cells, height * width, tasks, s.sums);
    product(grad_x, height, dim, GAIN, (matrix){s.cells, width, 1}, (matrix){s.pairs, 1, dim}, later);
    product(s.pairs, width, dim, 0, (matrix){s.cells, 1, width}, (matrix){x, 1, dim}, k + 1);
    for (long d = 0; d < dim; d++) {
        vec sum = {0}, *grad_middle = grad_x + k * dim + d;
        for (long l = 0; l < later; l++) {
            sum += s.pairs[l * dim + d] * middle[l * dim + d];
            grad_middle[l * dim] += s.pairs[l * dim + d] * middle[d];
        }
        *grad_middle += sum;
    }
}

static void chunk(const job *j, space s, long first, float *grad_coefficients) {
    long panels = least(PANELS, padded(j->n - first, LANES) / LANES), values = j->fields * j->dim;
    memset(s.panels, 0, panels * s.panel * sizeof(vec));
    for (long p = 0, at = first; p < panels; p++, at += LANES) {
        vec *x = s.panels + p * s.panel, *tasks = x + 2 * s.field_values;
        long count = least(LANES, j->n - at);
        exchange(x, s.dim, (float *)j->x + at * values, count, j->fields, j->dim, 0);
        if (j->grad) exchange(tasks, 0, (float *)j->grad + at * j->tasks, count, 1, j->tasks, 0);
    }
    for (long k = 0, start = 0, cells; k < j->fields; k++, start += cells) {
        cells = padded(k + 1, 2) * padded(j->fields - k, 2);
        if (j->grad) memset(s.sums, 0, j->tasks * cells * sizeof(vec));
        for (long p = 0; p < panels; p++)
            rectangle(j, s, s.panels + p * s.panel, k, j->coefficients + start);
        const vec *sums = s.sums;
        for (long c = start; j->grad && c < start + cells; c += 4)
            for (long t = 0; t < j->tasks; t++, sums += 4)
                add_lanes(grad_coefficients + t * j->cells + c, sums);
    }
    for (long p = 0, at = first; p < panels; p++, at += LANES) {
        vec *grad_x = s.panels + p * s.panel + s.field_values, *tasks = grad_x + s.field_values;
        long count = least(LANES, j->n - at);
        if (j->grad) exchange(grad_x, s.dim, j->grad_x + at * values, count, j->fields, j->dim, 1);
        else exchange(tasks, 0, j->out + at * j->tasks, count, 1, j->tasks, 1);
    }
}

/* Writes `out`, or the gradients if `grad` is given. Returns 1 if memory ran out. */
int cubics(const job *j) {
    long chunks = padded(j->n, PANELS * LANES) / (PANELS * LANES), dim = padded(j->dim, 2);
    long field_values = (j->fields + 1) * dim, panel = 2 * field_values + j->tasks;
    long cells = (j->fields / 2 + 2) * (j->fields / 2 + 2); /* no rectangle has more */
    long size = field_values + (1 + j->tasks) * cells + PANELS * panel;
    int failed = 0;
#pragma omp parallel for num_threads(j->threads) reduction(| : failed)
    for (long t = 0; t < j->threads; t++) {
        vec *own = aligned_alloc(sizeof(vec), size * sizeof(vec));
        if (!own) { failed = 1; continue; }
        vec *sums = own + field_values + cells;
        space s = {dim, field_values, panel, own, own + field_values, sums, sums + j->tasks * cells};
        float *gradient = j->grad ? j->grad_coefficients + t * j->tasks * j->cells : 0;
        for (long c = chunks * t / j->threads; c < chunks * (t + 1) / j->threads; c++)
            chunk(j, s, c * PANELS * LANES, gradient);
        free(own);
    }
    return failed;
}

/* One task, column by column. Here x lacks the last field, which is the constant 1. */

#define SHORT 64        /* columns whose values and slopes stay in the first cache */
#define LONG 512        /* columns that are added to the coefficients' gradient at once */
#define APART (LONG + 16) /* floats between their fields, which then fall in different cache sets */

/* Copies `count` columns to rows that are `stride` apart, with zeros past the last column. */
static void load_columns(const job *j, float *to, long stride, long first, long count) {
    long m = j->fields - 1, dim = j->dim, step = j->x_field, end = j->n * dim;
    for (long c = 0, r = first / dim, d = first % dim; c < count; c++) {
        if (first + c < end) {
            const float *x = j->x + r * j->x_row + d;
            for (long i = d; i < m; i += dim) __builtin_prefetch(x + 2 * j->x_row + i * step);
            _Pragma("GCC unroll 4") for (long i = 0; i < m; i++) to[i * stride + c] = x[i * step];
        } else
            for (long i = 0; i < m; i++) to[i * stride + c] = 0;
        to[m * stride + c] = 1, to[(m + 1) * stride + c] = 0;
        if (++d == dim) d = 0, r++;
    }
}

/* One side of a rectangle: `count` fields from `first` on, whose cells are `step` apart. */
typedef struct { long first, count, step; } side;

/* Adds the share of rectangle k to the slopes of `rows` fields, and with `middle` to field k's. */
static inline __attribute__((always_inline)) void add_slopes(row *slopes, const row *x, long k,
                                                             const float *cells, side own, side other,
                                                             int rows, int middle) {
    enum { STEP = SHORT / WIDTH };
    for (int p = 0; p < STEP; p++, x++, slopes++) {
        vec lo[ROWS] = {0}, hi[ROWS] = {0};
        const row *in = x + other.first * STEP, *end = in + other.count * STEP;
        for (const float *w = cells; in < end; in += STEP, w += other.step) {
            vec a = in->lo, b = in->hi;
            IN_REGISTER(a); IN_REGISTER(b);
            UNROLLED for (int i = 0; i < rows; i++)
                lo[i] += w[i * own.step] * a, hi[i] += w[i * own.step] * b;
        }
        if (middle) {
            vec a = slopes[k * STEP].lo, b = slopes[k * STEP].hi;
            UNROLLED for (int i = 0; i < rows; i++)
                a += lo[i] * x[(own.first + i) * STEP].lo, b += hi[i] * x[(own.first + i) * STEP].hi;
            slopes[k * STEP].lo = a, slopes[k * STEP].hi = b;
        }
        vec a = x[k * STEP].lo, b = x[k * STEP].hi;
        UNROLLED for (int i = 0; i < rows; i++) {
            row *slope = slopes + (own.first + i) * STEP;
            slope->lo += lo[i] * a, slope->hi += hi[i] * b;
        }
    }
}

static inline __attribute__((always_inline)) void add_side(row *slopes, const row *x, long k,
                                                           const float *cells, side own, side other,
                                                           int middle) {
    /* The tiles are of nearly one height, since a low one waits for its own sums. */
    for (long tiles = padded(own.count, ROWS) / ROWS; tiles; tiles--) {
        int rows = (int)own.count / (int)tiles;
#define CASE(n) case n: add_slopes(slopes, x, k, cells, own, other, n, middle); break;
        switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        own.first += rows, own.count -= rows, cells += rows * own.step;
    }
}

/* Writes each column's value to `out`, and its slopes to `grad_x`. */
static void values_and_slopes(const job *j, float *x, long first) {
    long fields = j->fields, m = fields - 1, dim = j->dim, count = least(SHORT, j->n * dim - first);
    float *slopes = x + (fields + 1) * SHORT;
    const float *cells = j->coefficients;
    load_columns(j, x, SHORT, first, SHORT);
    memset(slopes, 0, fields * SHORT * sizeof(float));
    for (long k = 0; k < fields; k++) {
        side earlier = {0, k + 1, padded(fields - k, 2)}, later = {k, fields - k, 1};
        if (earlier.count < later.count) { /* either side gives the middle's slope */
            add_side((row *)slopes, (row *)x, k, cells, earlier, later, 1);
            add_side((row *)slopes, (row *)x, k, cells, later, earlier, 0);
        } else {
            add_side((row *)slopes, (row *)x, k, cells, earlier, later, 0);
            add_side((row *)slopes, (row *)x, k, cells, later, earlier, 1);
        }
        cells += padded(k + 1, 2) * earlier.step;
    }
    vec thrice[SHORT / LANES] = {0}; /* by Euler's theorem, since every monomial has three factors */
    for (long i = 0; i < fields; i++)
        for (int v = 0; v < SHORT / LANES; v++)
            thrice[v] += ((vec *)(x + i * SHORT))[v] * ((vec *)(slopes + i * SHORT))[v];
    for (long c = 0, r = first / dim, d = first % dim; c < count; c++) {
        float *to = j->grad_x + r * m * dim + d;
        j->out[first + c] = thrice[c / LANES][c % LANES] / 3;
        __builtin_prefetch(to + (2 * dim + d) * m, 1);
        _Pragma("GCC unroll 4") for (long i = 0; i < m; i++) to[i * dim] = slopes[i * SHORT + c];
        if (++d == dim) d = 0, r++;
    }
}

static void times(vec *out, const vec *a, const vec *b) {
    _Pragma("GCC unroll 4") for (long c = 0; c < LONG / LANES; c++) out[c] = a[c] * b[c];
}

/* Adds the columns' monomials, times their rows' `grad`, to the coefficients' gradient. */
static void add_monomials(const job *j, float *space, long first, float *cells) {
    enum { COUNT = LONG / LANES, STEP = APART / LANES };
    vec *x = (vec *)space, *grad = x + (j->fields + 1) * STEP, *middle = grad + STEP;
    vec *scaled = middle + STEP;
    load_columns(j, space, APART, first, LONG);
    for (long c = 0; c < LONG; c++)
        ((float *)grad)[c] = first + c < j->n * j->dim ? j->grad[(first + c) / j->dim] : 0;
    for (long k = 0; k < j->fields; k++) {
        side earlier = {0, padded(k + 1, 2), padded(j->fields - k, 2)}, later = {k, earlier.step, 1};
        side own = earlier.count < later.count ? earlier : later;
        side other = earlier.count < later.count ? later : earlier;
        times(middle, grad, x + k * STEP);
        for (long a = 0, rows; a < own.count; a += rows) {
            rows = own.count - a == 8 ? 4 : least(ROWS, own.count - a);
            for (long i = 0; i < rows; i++) times(scaled + i * STEP, middle, x + (own.first + a + i) * STEP);
            for (long b = 0; b < other.count; b += 2) {
                vec sums[2 * ROWS];
                product(sums, rows, 2, 0, (matrix){scaled, STEP, 1},
                        (matrix){x + (other.first + b) * STEP, STEP, 1}, COUNT);
                for (long i = 0; i < rows; i += 2) {
                    float four[4] = {0}, *to = cells + (a + i) * own.step + b * other.step;
                    add_lanes(four, sums + 2 * i);
                    to[0] += four[0], to[other.step] += four[1];
                    to[own.step] += four[2], to[own.step + other.step] += four[3];
                }
            }
        }
        cells += earlier.count * later.count;
    }
}

/* Writes `out` and the slopes, or the coefficients' gradient if `grad` is given. Returns 1 if memory
 * ran out. */
int cubic(const job *j) {
    long size = j->grad ? LONG : SHORT, chunks = padded(j->n * j->dim, size) / size;
    int failed = 0;
#pragma omp parallel for num_threads(j->threads) reduction(| : failed)
    for (long t = 0; t < j->threads; t++) {
        float *own = aligned_alloc(64, (j->fields + 3 + ROWS) * APART * sizeof(float));
        if (!own) { failed = 1; continue; }
        for (long c = chunks * t / j->threads; c < chunks * (t + 1) / j->threads; c++)
            if (j->grad) add_monomials(j, own, c * size, j->grad_coefficients + t * j->cells);
            else values_and_slopes(j, own, c * size);
        free(own);
    }
    return failed;
}
