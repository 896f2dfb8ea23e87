/* The CIN's layers on a CPU. Products are formed for one panel of WIDTH columns at a time, in cache.
 *
 * Matrices are row-major float32 with n columns. Weights come in blocks of ROWS rows, each stored
 * column by column and the last filled with zeros. Each thread takes a fixed share of the columns and
 * has its own sum of the weights' gradient, so a result repeats bit for bit. compiled.py calls this.
 */
#include "tile.h"

#define CHUNK 128 /* columns that are added to the weights' gradient at once */
#define PANELS (CHUNK / WIDTH)

/* Product p is a[left[p]] * b[right[p]]. Its weights in rows below from[p], or from to[p] on, are
 * zero. Neither bound falls as p grows. From p up to end[p], left stays and right counts up. */
typedef struct { long count; const int *left, *right, *from, *to, *end; } products;

typedef struct {
    long n, threads, a_rows, b_rows, maps;
    products pairs, outer; /* the quartic multiplies map h by its outer product h */
    const float *a, *b, *weight, *transposed, *grad;
    float *out, *grad_a, *grad_b, *grad_weight;
} job;

static row times(row x, row y) { return (row){x.lo * y.lo, x.hi * y.hi}; }
static row add_times(row s, row x, row y) { return (row){s.lo + x.lo * y.lo, s.hi + x.hi * y.hi}; }

static void load(row *panel, const float *matrix, long rows, long n, long column) {
    if (column + WIDTH <= n) {
        for (long i = 0; i < rows; i++) panel[i] = *(const row *)(matrix + i * n + column);
        return;
    }
    memset(panel, 0, rows * sizeof(row));
    for (long i = 0; i < rows && column < n; i++)
        memcpy(panel + i, matrix + i * n + column, (n - column) * sizeof(float));
}

static void store(const row *panel, float *matrix, long rows, long n, long column) {
    for (long i = 0; i < rows && column < n; i++) {
        if (column + WIDTH <= n) *(row *)(matrix + i * n + column) = panel[i];
        else memcpy(matrix + i * n + column, panel + i, (n - column) * sizeof(float));
    }
}

static void form(row *out, const row *a, const row *b, products pairs) {
    for (long p = 0; p < pairs.count;) {
        const row factor = a[pairs.left[p]], *other = b + pairs.right[p];
        for (long end = pairs.end[p]; p < end; p++) out[p] = times(factor, *other++);
    }
}

/* Adds to the gradients of a and b, from that of their products. They must not overlap. */
static void spread(const row *grad, const row *a, const row *b, row *grad_a, row *grad_b,
                   products pairs) {
    for (long p = 0; p < pairs.count;) {
        int i = pairs.left[p];
        row sum = grad_a[i], factor = a[i];
        for (long j = pairs.right[p], end = pairs.end[p]; p < end; p++, j++) {
            sum = add_times(sum, grad[p], b[j]);
            grad_b[j] = add_times(grad_b[j], grad[p], factor);
        }
        grad_a[i] = sum;
    }
}

/* out = w[rows][columns] times in. */
static void multiply(row *out, const float *w, long rows, long columns, const row *in) {
    for (long h = 0; h < rows; h += ROWS) tile(out + h, 1, 0, w + h * columns, 1, ROWS, in, columns);
}

typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
typedef int places __attribute__((vector_size(32)));
#ifdef __clang__
#define PICK __builtin_shufflevector
#else
#define PICK(x, y, ...) __builtin_shuffle(x, y, (places){__VA_ARGS__})
#endif
#define EACH_OF_EIGHT _Pragma("GCC unroll 8") for (int i = 0; i < 8; i++)

/* Puts a panel of the maps' gradient into a chunk in which a row holds WIDTH maps of one column.
 * Each square of eight is transposed by interleaving single values, then pairs, then halves. */
static void transpose(row *chunk, const row *grad, long maps, long panel) {
    for (long h = 0; h < maps; h += 8)
        for (long c = 0; c < WIDTH; c += 8) {
            eight a[8], b[8];
            eight *out = (eight *)(chunk + h / WIDTH * CHUNK + panel * WIDTH + c) + h % WIDTH / 8;
            EACH_OF_EIGHT a[i] = ((const eight *)(grad + least(h + i, maps - 1)))[c / 8];
            EACH_OF_EIGHT b[i] = i & 1 ? PICK(a[i - 1], a[i], 2, 10, 3, 11, 6, 14, 7, 15)
                                       : PICK(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
            EACH_OF_EIGHT {
                int k = (i & 4) + (i >> 1 & 1);
                a[i] = i & 1 ? PICK(b[k], b[k + 2], 2, 3, 10, 11, 6, 7, 14, 15)
                             : PICK(b[k], b[k + 2], 0, 1, 8, 9, 4, 5, 12, 13);
            }
            EACH_OF_EIGHT
            out[i * WIDTH / 8] = i & 4 ? PICK(a[i - 4], a[i], 4, 5, 6, 7, 12, 13, 14, 15)
                                       : PICK(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        }
}

/* sums gains a chunk's share. It lists tiles of ROWS products by WIDTH maps, in the order of their
 * products, and leaves out those with no weights. a and b hold the chunk's panels one after another. */
static void add_weight_gradient(const job *j, row *sums, const row *a, const row *b,
                                const row *chunk) {
    row formed[ROWS][PANELS] __attribute__((aligned(64)));
    for (long p = 0; p < j->pairs.count; p += ROWS) {
        long last = least(p + ROWS, j->pairs.count) - 1;
        for (int i = 0; i < ROWS; i++) {
            long left = j->pairs.left[least(p + i, last)], right = j->pairs.right[least(p + i, last)];
            for (int s = 0; s < PANELS; s++)
                formed[i][s] = times(a[s * j->a_rows + left], b[s * j->b_rows + right]);
        }
        const row *maps = chunk;
        for (long rest = j->pairs.to[last]; rest > 0; rest -= WIDTH, maps += CHUNK, sums += ROWS) {
            if (rest > LANES) tile(sums, 1, GAIN, (float *)formed, CHUNK, 1, maps, CHUNK);
            else tile(sums, 1, GAIN | HALF, (float *)formed, CHUNK, 1, maps, CHUNK);
        }
    }
}

typedef struct { row *a, *b, *grad_a, *grad_b, *pairs, *maps, *chunk, *sums; } space;
typedef void work(const job *, space, long column);

/* Runs `each` on every chunk. Returns 1 if memory ran out. */
static int run(const job *j, work each) {
    long chunks = padded(j->n, CHUNK) / CHUNK, blocks = padded(j->maps, WIDTH) / WIDTH;
    long pairs = padded(j->pairs.count, ROWS), maps = padded(j->maps, ROWS);
    long sizes[] = {PANELS * j->a_rows, PANELS * j->b_rows, j->a_rows, j->b_rows,
                    pairs, maps, j->grad_weight ? blocks * CHUNK : 0};
    int failed = 0;
#pragma omp parallel for num_threads(j->threads) reduction(| : failed)
    for (long t = 0; t < j->threads; t++) {
        long at[8] = {0};
        for (int i = 0; i < 7; i++) at[i + 1] = at[i] + sizes[i];
        row *own = aligned_alloc(sizeof(row), at[7] * sizeof(row));
        if (!own) { failed = 1; continue; }
        memset(own + at[6], 0, sizes[6] * sizeof(row));
        space s = {own, own + at[1], own + at[2], own + at[3], own + at[4], own + at[5], own + at[6],
                   j->grad_weight ? (row *)j->grad_weight + t * pairs * blocks : 0};
        for (long c = chunks * t / j->threads; c < chunks * (t + 1) / j->threads; c++)
            each(j, s, c * CHUNK);
        free(own);
    }
    return failed;
}

static void layer_chunk(const job *j, space s, long first) {
    for (long column = first; column < least(first + CHUNK, j->n); column += WIDTH) {
        load(s.a, j->a, j->a_rows, j->n, column);
        load(s.b, j->b, j->b_rows, j->n, column);
        form(s.pairs, s.a, s.b, j->pairs);
        multiply(s.maps, j->weight, j->maps, j->pairs.count, s.pairs);
        store(s.maps, j->out, j->maps, j->n, column);
    }
}

static void layer_backward_chunk(const job *j, space s, long first) {
    for (long panel = 0; panel < PANELS; panel++) {
        long column = first + panel * WIDTH;
        row *a = s.a + panel * j->a_rows, *b = s.b + panel * j->b_rows;
        load(a, j->a, j->a_rows, j->n, column);
        load(b, j->b, j->b_rows, j->n, column);
        load(s.maps, j->grad, j->maps, j->n, column);
        transpose(s.chunk, s.maps, j->maps, panel);
        multiply(s.pairs, j->transposed, j->pairs.count, j->maps, s.maps);
        memset(s.grad_a, 0, j->a_rows * sizeof(row));
        memset(s.grad_b, 0, j->b_rows * sizeof(row));
        spread(s.pairs, a, b, s.grad_a, s.grad_b, j->pairs);
        store(s.grad_a, j->grad_a, j->a_rows, j->n, column);
        store(s.grad_b, j->grad_b, j->b_rows, j->n, column);
    }
    add_weight_gradient(j, s.sums, s.a, s.b, s.chunk);
}

/* A staircase times `in` gives a weight to each of the products `rows` of x. This adds to `slope` the
 * slope in x of their weighted sum. w has only each block's columns that are not zero. */
static void add_slope(row *slope, const float *w, const row *in, const row *x, products rows) {
    for (long h = 0; h < rows.count; h += ROWS) {
        long count = least(ROWS, rows.count - h), from = rows.from[h], to = rows.to[h + count - 1];
        row sums[ROWS];
        tile(sums, 1, 0, w, 1, ROWS, in + from, to - from);
        w += (to - from) * ROWS;
        long i = rows.left[h], k = rows.right[h];
        if (rows.end[h] >= h + ROWS) { /* most blocks have one left factor */
            row sum = slope[i], factor = x[i];
            UNROLLED for (int r = 0; r < ROWS; r++) sum = add_times(sum, sums[r], x[k + r]);
            slope[i] = sum;
            UNROLLED for (int r = 0; r < ROWS; r++)
                slope[k + r] = add_times(slope[k + r], sums[r], factor);
            continue;
        }
        UNROLLED for (int r = 0; r < ROWS; r++) {
            if (r == count) break;
            i = rows.left[h + r], k = rows.right[h + r];
            slope[i] = add_times(slope[i], sums[r], x[k]);
            slope[k] = add_times(slope[k], sums[r], x[i]);
        }
    }
}

/* A column's value is one number, so its slope in x is found here too if grad_a is given. Each half
 * of the slope runs over the whole chunk in turn, so that its weights stay in cache. */
static void quartic_chunk(const job *j, space s, long first) {
    long m = j->a_rows, panels = padded(least(CHUNK, j->n - first), WIDTH) / WIDTH;
    memset(s.b, 0, panels * m * sizeof(row));
    for (long p = 0; p < panels; p++) load(s.a + p * m, j->a, m, j->n, first + p * WIDTH);
    for (long p = 0; p < panels; p++) {
        row *x = s.a + p * m, *slope = s.b + p * m, twice = {0};
        form(s.pairs, x, x, j->pairs);
        add_slope(slope, j->weight, s.pairs, x, j->outer);
        /* x times the slope of a quadratic form is twice its value. */
        for (long i = 0; i < m; i++) twice = add_times(twice, slope[i], x[i]);
        store(&(row){twice.lo / 2, twice.hi / 2}, j->out, 1, j->n, first + p * WIDTH);
    }
    for (long p = 0; p < panels && j->grad_a; p++) {
        row *x = s.a + p * m, *slope = s.b + p * m;
        form(s.pairs, x, x, j->outer);
        add_slope(slope, j->transposed, s.pairs, x, j->pairs);
        store(slope, j->grad_a, m, j->n, first + p * WIDTH);
    }
}

static void quartic_backward_chunk(const job *j, space s, long first) {
    for (long panel = 0; panel < PANELS; panel++) {
        row *x = s.a + panel * j->a_rows, grad;
        load(x, j->a, j->a_rows, j->n, first + panel * WIDTH);
        load(&grad, j->grad, 1, j->n, first + panel * WIDTH);
        for (long i = 0; i < j->a_rows; i++) s.b[i] = times(x[i], grad);
        form(s.maps, x, s.b, j->outer);
        transpose(s.chunk, s.maps, j->maps, panel);
    }
    add_weight_gradient(j, s.sums, s.a, s.a, s.chunk);
}

int layer(const job *j) { return run(j, layer_chunk); }
int layer_backward(const job *j) { return run(j, layer_backward_chunk); }
int quartic(const job *j) { return run(j, quartic_chunk); }
int quartic_backward(const job *j) { return run(j, quartic_backward_chunk); }
