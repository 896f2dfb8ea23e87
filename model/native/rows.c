/* The lookup of some tables, and a whole step of its rows: their average, the update and L2.
 *
 * The rows are scattered over more memory than a cache holds. So each is touched once, and fetched
 * some turns before that. pipelines/training/optim/cpu_step.py calls this.
 */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define AHEAD 12
#define BAGS 128 /* of each lookup, that are summed in one turn */
#define REMEMBERED 1024 /* powers */

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

typedef struct {
    long threads, batch, width, squares_width, shards, step, averaged_to;
    double power, lr, eps;
    float *weight, *squares, *average; /* all but the first may be null */
    int32_t *last_step;
    const int64_t *shard_starts, *first_lookups; /* by shard, and one more for the end */
    const float *l2;                             /* by shard */
    const int64_t *ids, *offsets;                /* bag b of lookup f is number f * batch + b */
    const float *id_weights, *grad;              /* grad is (batch, lookups, width) */
    float *out;                                  /* and so is this */
} job;

typedef struct { long count; int64_t *rows; four *sums; } gradients;

static inline __attribute__((always_inline)) void fetch(const float *row, long width) {
    for (long c = 0; c < width; c += 16) __builtin_prefetch(row + c);
    __builtin_prefetch(row + width - 1);
}

/* As in FBGEMM's lookup, an id that is out of range means the first row. */
static inline int64_t row_of(const job *j, long shard, long i) {
    int64_t start = j->shard_starts[shard], rows = j->shard_starts[shard + 1] - start;
    return start + ((uint64_t)j->ids[i] < (uint64_t)rows ? j->ids[i] : 0);
}

/* Sums each distinct row's gradient. `places` is an empty hash table of 2**bits entries. */
static void add_up(const job *j, long shard, gradients *g, int32_t *places, int bits) {
    long fours = j->width / 4, across = j->first_lookups[j->shards] * j->width;
    for (long f = j->first_lookups[shard]; f < j->first_lookups[shard + 1]; f++)
        for (long b = 0; b < j->batch; b++) {
            const float *grad = j->grad + b * across + f * j->width;
            const int64_t *bag = j->offsets + f * j->batch + b;
            fetch(grad + AHEAD * across, j->width);
            for (long i = bag[0]; i < bag[1]; i++) {
                int64_t row = row_of(j, shard, i);
                uint64_t at = (uint64_t)row * 0x9E3779B97F4A7C15u >> (64 - bits);
                while (places[at] && g->rows[places[at] - 1] != row) at = (at + 1) % (1ul << bits);
                if (!places[at]) g->rows[g->count] = row, places[at] = ++g->count;
                four *sum = g->sums + (places[at] - 1) * fours;
                for (long c = 0; c < fours; c++) sum[c] += j->id_weights[i] * ((const four *)grad)[c];
            }
        }
}

static four root(four values) {
    _Pragma("omp simd") for (int k = 0; k < 4; k++) values[k] = sqrtf(values[k]);
    return values;
}

/* `pull` is the L2 of all the steps that the row has missed. */
static void update_row(const job *j, int64_t row, const four *grad, float pull) {
    long fours = j->width / 4;
    float lr = j->lr, eps = j->eps;
    four *weight = (four *)(j->weight + row * j->width), rate = (four){0} + lr;
    if (j->squares_width == 1) {
        four sum = {0};
        for (long c = 0; c < fours; c++) sum += grad[c] * grad[c];
        j->squares[row] += (sum[0] + sum[1] + sum[2] + sum[3]) / j->width;
        rate /= sqrtf(j->squares[row]) + eps;
    }
    for (long c = 0; c < fours; c++) {
        if (j->squares_width > 1) {
            four *squares = (four *)j->squares + row * fours + c;
            *squares += grad[c] * grad[c];
            rate = lr / (root(*squares) + eps);
        }
        weight[c] = (weight[c] - rate * grad[c]) / (1 + pull * rate);
    }
}

static void update(const job *j, long shard, const gradients *g) {
    long width = j->width, bases[REMEMBERED];
    float powers[REMEMBERED];
    memset(bases, -1, sizeof bases);
    for (long i = 0; i < g->count; i++) {
        if (i + AHEAD < g->count) {
            int64_t soon = g->rows[i + AHEAD];
            fetch(j->weight + soon * width, width);
            if (j->squares) fetch(j->squares + soon * j->squares_width, j->squares_width);
            if (j->average) fetch(j->average + soon * width, width);
            if (j->last_step) __builtin_prefetch(j->last_step + soon);
        }
        int64_t row = g->rows[i];
        long last = j->last_step ? j->last_step[row] : j->step;
        if (j->average && j->step) {
            long covered = last - 1 > j->averaged_to ? last - 1 : j->averaged_to;
            long at = covered % REMEMBERED;
            if (bases[at] != covered)
                bases[at] = covered, powers[at] = powf((float)covered / j->step, j->power);
            const four *weight = (const four *)(j->weight + row * width);
            four *average = (four *)(j->average + row * width);
            for (long c = 0; c < width / 4; c++)
                average[c] = weight[c] + powers[at] * (average[c] - weight[c]);
        }
        update_row(j, row, g->sums + i * width / 4, j->l2[shard] * (j->step + 1 - last));
        if (j->last_step) j->last_step[row] = j->step + 1;
    }
}

/* A thread takes whole shards, so a result repeats bit for bit. Returns 1 if memory ran out. */
int step(const job *j) {
    int failed = 0;
#pragma omp parallel for num_threads(j->threads) schedule(dynamic) reduction(| : failed)
    for (long shard = 0; shard < j->shards; shard++) {
        const int64_t *first = j->first_lookups + shard, *start = j->shard_starts + shard;
        long ids = j->offsets[first[1] * j->batch] - j->offsets[first[0] * j->batch];
        long most = ids < start[1] - start[0] ? ids : start[1] - start[0];
        if (!most) continue;
        int bits = 66 - __builtin_clzl(most); /* so it stays under a quarter full */
        int32_t *places = calloc(1ul << bits, sizeof(int32_t));
        gradients g = {0, malloc(most * sizeof(int64_t)), calloc(most * j->width, sizeof(float))};
        if (places && g.rows && g.sums) add_up(j, shard, &g, places, bits), update(j, shard, &g);
        else failed = 1;
        free(places), free(g.rows), free(g.sums);
    }
    return failed;
}

/* Writes each bag's weighted sum of rows to `out`. */
int look_up(const job *j) {
    long lookups = j->first_lookups[j->shards], width = j->width, batch = j->batch;
#pragma omp parallel for num_threads(j->threads)
    for (long first = 0; first < batch; first += BAGS) {
        long count = batch - first < BAGS ? batch - first : BAGS;
        /* Each turn fetches the rows of one lookup's bags, and sums those of the lookup before. */
        for (long f = 0, shard = 0, before = 0; f <= lookups; f++, before = shard) {
            if (f < lookups) {
                while (j->first_lookups[shard + 1] <= f) shard++;
                const int64_t *bags = j->offsets + f * batch + first;
                for (long i = bags[0]; i < bags[count]; i++)
                    fetch(j->weight + row_of(j, shard, i) * width, width);
            }
            for (long b = first; f && b < first + count; b++) {
                const int64_t *bag = j->offsets + (f - 1) * batch + b;
                four *sum = (four *)(j->out + (b * lookups + f - 1) * width);
                for (long c = 0; c < width / 4; c++) {
                    four total = {0};
                    for (long i = bag[0]; i < bag[1]; i++) {
                        const four *row = (const four *)(j->weight + row_of(j, before, i) * width);
                        total += j->id_weights[i] * row[c];
                    }
                    sum[c] = total;
                }
            }
        }
    }
    return 0;
}
