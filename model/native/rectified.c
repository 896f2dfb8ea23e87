/* A bilinear layer whose input maps come from a ReLU, so that about half of them are zero.
 *
 * For each input map, only the columns in which it is not zero are gathered and multiplied. The
 * maps' gradient is left zero at the others, as the ReLU's own backward pass would make it.
 *
 * Unlike cin.c, x, out and the gradients of both have one column after another, padded to whole
 * rows. a and grad_a are (inputs, n). rectified.py packs the weights and calls this.
 */
#include "tile.h"

#define CHUNK 192 /* columns; a multiple of ROWS */

typedef struct {
    long n, threads, inputs, fields, maps;
    const float *a;
    const row *x, *weight, *grad;
    float *grad_a;
    row *out, *grad_x, *grad_weight;
} job;

typedef struct {
    long count, at[CHUNK];  /* the columns that were gathered */
    long x_rows, map_rows;  /* in one column */
    row *products, *maps, *by_block, *slopes, *sums;
} space;
typedef void work(const job *, space *, long input);

static void gather(const job *j, space *s, long input, long first) {
    const float *a = j->a + input * j->n;
    s->count = 0;
    for (long c = first; c < least(first + CHUNK, j->n); c++)
        s->at[s->count] = c, s->count += a[c] != 0;
    for (long k = 0; k < s->count; k++)
        for (long r = 0; r < s->x_rows; r++) {
            const row *x = j->x + s->at[k] * s->x_rows + r;
            row *product = s->products + k * s->x_rows + r;
            product->lo = a[s->at[k]] * x->lo, product->hi = a[s->at[k]] * x->hi;
        }
}

/* weight is [input][block of maps][field]. */
static void forward_input(const job *j, space *s, long input) {
    const row *weight = j->weight + input * s->map_rows * j->fields;
    long stride = s->x_rows * WIDTH;
    for (long k = 0; k < s->count; k += ROWS) {
        for (long h = 0; h < s->map_rows; h++)
            tile(s->maps + h, s->map_rows, 0, (float *)s->products + k * stride, stride, 1,
                 weight + h * j->fields, j->fields);
        for (long i = 0; i < least(ROWS, s->count - k); i++) {
            row *out = j->out + s->at[k + i] * s->map_rows, *found = s->maps + i * s->map_rows;
            for (long h = 0; h < s->map_rows; h++) out[h].lo += found[h].lo, out[h].hi += found[h].hi;
        }
    }
}

/* From the gradient of one column's products. */
static void spread(const job *j, const space *s, const row *slope, long input, long column) {
    const row *x = j->x + column * s->x_rows;
    row *grad_x = j->grad_x + column * s->x_rows;
    float a = j->a[input * j->n + column], total = 0;
    vec sum = {0};
    for (long r = 0; r < s->x_rows; r++) {
        sum += slope[r].lo * x[r].lo + slope[r].hi * x[r].hi;
        grad_x[r].lo += a * slope[r].lo, grad_x[r].hi += a * slope[r].hi;
    }
    for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    j->grad_a[input * j->n + column] = total;
}

/* weight is [input][block of fields][map], and its gradient [input][block of maps][field]. */
static void backward_input(const job *j, space *s, long input) {
    const row *weight = j->weight + input * s->x_rows * j->maps;
    for (long k = 0; k < s->count; k++)
        for (long h = 0; h < s->map_rows; h++) {
            const row *grad = j->grad + s->at[k] * s->map_rows + h;
            row *by_column = s->maps + k * s->map_rows + h, *by_block = s->by_block + h * CHUNK + k;
            by_column->lo = by_block->lo = grad->lo, by_column->hi = by_block->hi = grad->hi;
        }
    long stride = s->map_rows * WIDTH, fields = padded(j->fields, ROWS);
    for (long r = 0; r < s->x_rows; r++)
        for (long k = 0; k < s->count; k += ROWS) {
            row *slopes = s->slopes + k * s->x_rows + r;
            const float *grad = (float *)s->maps + k * stride;
            if (j->fields - r * WIDTH <= LANES)
                tile(slopes, s->x_rows, HALF, grad, stride, 1, weight + r * j->maps, j->maps);
            else tile(slopes, s->x_rows, 0, grad, stride, 1, weight + r * j->maps, j->maps);
        }
    for (long k = 0; k < s->count; k++) spread(j, s, s->slopes + k * s->x_rows, input, s->at[k]);
    for (long h = 0; h < s->map_rows; h++)
        for (long f = 0; f < fields; f += ROWS)
            tile(s->sums + (input * s->map_rows + h) * fields + f, 1, GAIN, (float *)s->products + f,
                 1, s->x_rows * WIDTH, s->by_block + h * CHUNK, s->count);
}

/* Each thread takes a fixed share of the columns. Returns 1 if memory ran out. */
static int run(const job *j, work each) {
    long x_rows = padded(j->fields, WIDTH) / WIDTH, map_rows = padded(j->maps, WIDTH) / WIDTH;
    long narrow = (CHUNK + 2) * x_rows, wide = CHUNK * map_rows; /* a tile reads past the last field */
    long chunks = padded(j->n, CHUNK) / CHUNK, bytes = 2 * (narrow + wide) * sizeof(row);
    int failed = 0;
#pragma omp parallel for num_threads(j->threads) reduction(| : failed)
    for (long t = 0; t < j->threads; t++) {
        row *own = aligned_alloc(sizeof(row), bytes);
        if (!own) { failed = 1; continue; }
        memset(own, 0, bytes);
        space s = {0, {0}, x_rows, map_rows, own, own + narrow, own + narrow + wide,
                   own + narrow + 2 * wide, 0};
        if (j->grad_weight) s.sums = j->grad_weight + t * j->inputs * map_rows * padded(j->fields, ROWS);
        for (long c = chunks * t / j->threads; c < chunks * (t + 1) / j->threads; c++)
            for (long input = 0; input < j->inputs; input++) {
                gather(j, &s, input, c * CHUNK);
                each(j, &s, input);
            }
        free(own);
    }
    return failed;
}

int forward(const job *j) { return run(j, forward_input); }
int backward(const job *j) { return run(j, backward_input); }
