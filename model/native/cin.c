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
 * zero. Neither bound falls as p grows. */
typedef struct { long count; const int *left, *right, *from, *to; } products;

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
    for (long p = 0; p < pairs.count; p++) out[p] = times(a[pairs.left[p]], b[pairs.right[p]]);
}

/* Adds to the gradients of a and b, from that of their products. They must not overlap. */
static void spread(const row *grad, const row *a, const row *b, row *grad_a, row *grad_b,
                   products pairs) {
    for (long p = 0; p < pairs.count;) {
        int i = pairs.left[p];
        row sum = grad_a[i], factor = a[i];
        for (; p < pairs.count && pairs.left[p] == i; p++) {
            int j = pairs.right[p];
            sum = add_times(sum, grad[p], b[j]);
            grad_b[j] = add_times(grad_b[j], grad[p], factor);
        }
        grad_a[i] = sum;
    }
}

/* out = w[rows.count][stride] times in, over the columns of w that `rows` says are not zero. */
static void multiply(row *out, const float *w, long stride, const row *in, products rows) {
    for (long h = 0; h < rows.count; h += ROWS) {
        long from = rows.from[h], to = rows.to[least(h + ROWS, rows.count) - 1];
        tile(out + h, 1, 0, w + h * stride + from * ROWS, 1, ROWS, in + from, to - from);
    }
}

/* Puts a panel of the maps' gradient into a chunk in which a row holds WIDTH maps of one column. */
static void transpose(row *chunk, const row *grad, long maps, long panel) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    for (long h = 0; h < maps; h += 4) {
        four *target = (four *)(chunk + h / WIDTH * CHUNK + panel * WIDTH) + h % WIDTH / 4;
        const four *in[4];
        for (int i = 0; i < 4; i++) in[i] = (const four *)(grad + least(h + i, maps - 1));
        for (int c = 0; c < WIDTH / 4; c++, target += WIDTH) {
            four a = in[0][c], b = in[1][c], d = in[2][c], e = in[3][c];
            four low = {a[0], b[0], a[1], b[1]}, high = {a[2], b[2], a[3], b[3]};
            four lower = {d[0], e[0], d[1], e[1]}, higher = {d[2], e[2], d[3], e[3]};
            target[0] = (four){low[0], low[1], lower[0], lower[1]};
            target[WIDTH / 4] = (four){low[2], low[3], lower[2], lower[3]};
            target[WIDTH / 2] = (four){high[0], high[1], higher[0], higher[1]};
            target[3 * WIDTH / 4] = (four){high[2], high[3], higher[2], higher[3]};
        }
    }
}

/* sums[product][map] gains a chunk's share. a and b hold the chunk's panels one after another. */
static void add_weight_gradient(const job *j, row *sums, const row *a, const row *b,
                                const row *chunk) {
    long blocks = padded(j->maps, WIDTH) / WIDTH;
    row formed[ROWS][PANELS];
    for (long p = 0; p < j->pairs.count; p += ROWS) {
        long last = least(p + ROWS, j->pairs.count) - 1;
        for (int i = 0; i < ROWS; i++) {
            long left = j->pairs.left[least(p + i, last)], right = j->pairs.right[least(p + i, last)];
            for (int s = 0; s < PANELS; s++)
                formed[i][s] = times(a[s * j->a_rows + left], b[s * j->b_rows + right]);
        }
        for (long h = 0; h * WIDTH < j->pairs.to[last]; h++)
            tile(sums + p * blocks + h, blocks, GAIN, (float *)formed, CHUNK, 1, chunk + h * CHUNK,
                 CHUNK);
    }
}

typedef struct { row *a, *b, *grad_a, *grad_b, *pairs, *maps, *outer, *chunk, *sums; } space;
typedef void work(const job *, space, long column);

/* Runs `each` on every chunk. Returns 1 if memory ran out. */
static int run(const job *j, work each) {
    long chunks = padded(j->n, CHUNK) / CHUNK, blocks = padded(j->maps, WIDTH) / WIDTH;
    long pairs = padded(j->pairs.count, ROWS), maps = padded(j->maps, ROWS);
    long sizes[] = {PANELS * j->a_rows, PANELS * j->b_rows, j->a_rows, j->b_rows,
                    pairs, maps, maps, j->grad_weight ? blocks * CHUNK : 0};
    int failed = 0;
#pragma omp parallel for num_threads(j->threads) reduction(| : failed)
    for (long t = 0; t < j->threads; t++) {
        long at[9] = {0};
        for (int i = 0; i < 8; i++) at[i + 1] = at[i] + sizes[i];
        row *own = aligned_alloc(sizeof(row), at[8] * sizeof(row));
        if (!own) { failed = 1; continue; }
        memset(own + at[7], 0, sizes[7] * sizeof(row));
        space s = {own, own + at[1], own + at[2], own + at[3], own + at[4], own + at[5], own + at[6],
                   own + at[7], j->grad_weight ? (row *)j->grad_weight + t * pairs * blocks : 0};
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
        multiply(s.maps, j->weight, j->pairs.count, s.pairs, j->outer);
        store(s.maps, j->out, j->maps, j->n, column);
    }
}

static void clear_gradients(const job *j, space s) {
    memset(s.grad_a, 0, j->a_rows * sizeof(row));
    memset(s.grad_b, 0, j->b_rows * sizeof(row));
}

static void layer_backward_chunk(const job *j, space s, long first) {
    for (long panel = 0; panel < PANELS; panel++) {
        long column = first + panel * WIDTH;
        row *a = s.a + panel * j->a_rows, *b = s.b + panel * j->b_rows;
        load(a, j->a, j->a_rows, j->n, column);
        load(b, j->b, j->b_rows, j->n, column);
        load(s.maps, j->grad, j->maps, j->n, column);
        transpose(s.chunk, s.maps, j->maps, panel);
        multiply(s.pairs, j->transposed, j->maps, s.maps, j->pairs);
        clear_gradients(j, s);
        spread(s.pairs, a, b, s.grad_a, s.grad_b, j->pairs);
        store(s.grad_a, j->grad_a, j->a_rows, j->n, column);
        store(s.grad_b, j->grad_b, j->b_rows, j->n, column);
    }
    add_weight_gradient(j, s.sums, s.a, s.b, s.chunk);
}

/* A column's value is one number, so its slope in x is found here too if grad_a is given. */
static void quartic_chunk(const job *j, space s, long first) {
    for (long column = first; column < least(first + CHUNK, j->n); column += WIDTH) {
        load(s.a, j->a, j->a_rows, j->n, column);
        form(s.pairs, s.a, s.a, j->pairs);
        form(s.outer, s.a, s.a, j->outer);
        multiply(s.maps, j->weight, j->pairs.count, s.pairs, j->outer);
        row value = {0};
        for (long h = 0; h < j->maps; h++) value = add_times(value, s.maps[h], s.outer[h]);
        store(&value, j->out, 1, j->n, column);
        if (!j->grad_a) continue;
        clear_gradients(j, s);
        spread(s.maps, s.a, s.a, s.grad_a, s.grad_b, j->outer);
        multiply(s.pairs, j->transposed, j->maps, s.outer, j->pairs);
        spread(s.pairs, s.a, s.a, s.grad_a, s.grad_b, j->pairs);
        store(s.grad_a, j->grad_a, j->a_rows, j->n, column);
        store(s.grad_b, j->grad_b, j->b_rows, j->n, column);
    }
}

static void quartic_backward_chunk(const job *j, space s, long first) {
    for (long panel = 0; panel < PANELS; panel++) {
        row *x = s.a + panel * j->a_rows, grad;
        load(x, j->a, j->a_rows, j->n, first + panel * WIDTH);
        load(&grad, j->grad, 1, j->n, first + panel * WIDTH);
        for (long i = 0; i < j->a_rows; i++) s.b[i] = times(x[i], grad);
        form(s.outer, x, s.b, j->outer);
        transpose(s.chunk, s.outer, j->maps, panel);
    }
    add_weight_gradient(j, s.sums, s.a, s.a, s.chunk);
}

int layer(const job *j) { return run(j, layer_chunk); }
int layer_backward(const job *j) { return run(j, layer_backward_chunk); }
int quartic(const job *j) { return run(j, quartic_chunk); }
int quartic_backward(const job *j) { return run(j, quartic_backward_chunk); }
