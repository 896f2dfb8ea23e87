/* Copies rows of Arrow columns, which hold numbers or lists of numbers and no nulls.
 *
 * pipelines/training/data/blocks.py calls this.
 */
#include <stdint.h>
#include <string.h>

#define SHORT 16 /* bytes that are copied with no call. Each column of `out` has so many to spare */
#define SIMD _Pragma("omp simd")

typedef struct { char *values; int32_t *offsets; } column; /* only lists have offsets */
typedef struct { const column *columns; long first, count; } run;

/* The values that the runs have in each column. */
void count_values(long *counts, long columns, const run *runs, long run_count) {
    for (const run *r = runs; r < runs + run_count; r++)
        for (long c = 0; c < columns; c++) {
            const int32_t *offsets = r->columns[c].offsets;
            counts[c] += offsets ? offsets[r->first + r->count] - offsets[r->first] : r->count;
        }
}

/* Puts the runs end to end. `sizes` has the bytes of each column's values. */
void join(const column *out, const long *sizes, long columns, const run *runs, long run_count) {
    for (long c = 0; c < columns; c++) {
        long rows = 0, values = 0;
        if (out[c].offsets) out[c].offsets[0] = 0;
        for (const run *r = runs; r < runs + run_count; r++) {
            column in = r->columns[c];
            long from = r->first, to = from + r->count;
            if (in.offsets) {
                int32_t shift = values - in.offsets[from], *ends = out[c].offsets + rows + 1;
                SIMD for (long i = 0; i < r->count; i++) ends[i] = in.offsets[from + 1 + i] + shift;
                from = in.offsets[from], to = in.offsets[to];
            }
            memcpy(out[c].values + values * sizes[c], in.values + from * sizes[c], (to - from) * sizes[c]);
            rows += r->count, values += to - from;
        }
    }
}

static void take_lists(column out, column in, long size, long rows, const long *order, long count) {
    long values = 0, end = in.offsets[rows] * size;
    out.offsets[0] = 0;
    for (long i = 0; i < count; i++) {
        long from = in.offsets[order[i]], length = in.offsets[order[i] + 1] - from;
        char *target = out.values + values * size, *source = in.values + from * size;
        if (length * size <= SHORT && from * size + SHORT <= end) memcpy(target, source, SHORT);
        else memcpy(target, source, length * size);
        out.offsets[i + 1] = values += length;
    }
}

/* Takes `count` different ones of a block's rows. */
void take(const column *out, const long *sizes, long columns, const column *in, long rows,
          const long *order, long count) {
    for (long c = 0; c < columns; c++) {
        char *target = out[c].values, *source = in[c].values;
        long size = sizes[c];
        if (in[c].offsets) take_lists(out[c], in[c], size, rows, order, count);
        else if (size == 4) for (long i = 0; i < count; i++) memcpy(target + 4 * i, source + 4 * order[i], 4);
        else for (long i = 0; i < count; i++) memcpy(target + size * i, source + size * order[i], size);
    }
}

/* A run's bags, field after field. `fields` has each one's column of ids, and of weights or -1. */
void bags(int64_t *ids, float *weights, int32_t *lengths, const long *fields, long count, const run *r) {
    for (long f = 0; f < count; f++, lengths += r->count) {
        column in = r->columns[fields[2 * f]];
        long from = r->first, rows = r->count, values = rows;
        if (in.offsets) {
            const int32_t *offsets = in.offsets + from;
            SIMD for (long i = 0; i < rows; i++) lengths[i] = offsets[i + 1] - offsets[i];
            from = offsets[0], values = offsets[rows] - from;
        } else SIMD for (long i = 0; i < rows; i++) lengths[i] = 1;
        SIMD for (long i = 0; i < values; i++) ids[i] = ((const int32_t *)in.values)[from + i];
        if (fields[2 * f + 1] < 0) SIMD for (long i = 0; i < values; i++) weights[i] = 1;
        else memcpy(weights, (float *)r->columns[fields[2 * f + 1]].values + from, values * sizeof(float));
        ids += values, weights += values;
    }
}
