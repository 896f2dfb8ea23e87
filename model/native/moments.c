/* Several cubics of the same embeddings, one for each task. moments.py explains it, and calls this.
 *
 * A vector holds one value of LANES rows. The monomials x[j] x[k] x[l] with j <= k <= l form a
 * rectangle of cells for each k, whose two sides are padded to even lengths. Each thread takes a
 * fixed share of the rows and has its own sum of the coefficients' gradient, as in cin.c.
 */
#include "tile.h"

#define PANELS 16 /* of LANES rows each, whose gradients are summed before the lanes are */

typedef struct {
    long n, threads, fields, dim, tasks, cells;
    const float *x, *coefficients, *grad; /* (n, fields, dim), (tasks, cells) and (n, tasks) */
    float *out, *grad_x, *grad_coefficients;
} job;

typedef struct { const vec *at; long across, along; } matrix;

static inline __attribute__((always_inline)) void lane_tile(vec *out, long stride, int mode, int rows,
                                                            matrix u, matrix v, long count) {
    vec lo[ROWS] = {0}, hi[ROWS] = {0};
    for (long c = 0; c < count; c++, u.at += u.along, v.at += v.along) {
        vec x = v.at[0], y = v.at[v.across];
        UNROLLED for (int i = 0; i < rows; i++) {
            vec factor = u.at[i * u.across];
#if defined(__AVX__)
            __asm__("" : "+v"(factor)); /* or GCC loads it again for the second product */
#endif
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
static void add_lanes(float *out, const vec *in) {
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
