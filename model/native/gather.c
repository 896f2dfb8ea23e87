/* Shuffles and copies rows of Arrow columns, which hold numbers or lists of numbers and no nulls.
 *
 * pipelines/training/data/blocks.py calls this. A block is one buffer, which starts with a table
 * of its columns.
 */
#include <stdint.h>
#include <string.h>

#define SHORT 16 /* bytes that are copied with no call. Each column of a block has so many to spare */
#define LINE 64  /* bytes in a cache line */
#define AHEAD 4  /* runs that are fetched before they are copied */
#define SIMD _Pragma("omp simd")

/* An array in Arrow's C data interface, up to the last member that is read here. */
typedef struct arrow {
    int64_t length, null_count, offset, n_buffers, n_children;
    void **buffers;
    struct arrow **children;
} arrow;

typedef struct { char *values; int32_t *offsets; long size; } column; /* only lists have offsets */
typedef struct { const column *columns; long first, count; } run;

static char *reserve(char **free, long bytes) {
    char *start = (char *)(((uintptr_t)*free + LINE - 1) / LINE * LINE);
    *free = start + bytes + SHORT;
    return start;
}

static inline void take_lists(column out, column in, long size, long rows, const long *order, long count) {
    long values = 0, end = in.offsets[rows];
    out.offsets[0] = 0;
    for (long i = 0; i < count; i++) {
        long from = in.offsets[order[i]], length = in.offsets[order[i] + 1] - from;
        char *target = out.values + values * size, *source = in.values + from * size;
        if (length * size <= SHORT && from + SHORT <= end) memcpy(target, source, SHORT);
        else memcpy(target, source, length * size);
        out.offsets[i + 1] = values += length;
    }
}

/* Reads memory in order, which is far quicker than fetching it in the order of a shuffle. */
static inline void fetch(const void *start, long bytes) {
    for (long at = 0; at < bytes; at += LINE) __builtin_prefetch((const char *)start + at);
}

/* Makes a block of `count` different rows of a record batch that is no slice of another.
 * `sizes` has the bytes of each column's values. */
void take(column *block, const arrow *batch, const long *sizes, const long *order, long count) {
    char *free = (char *)(block + batch->n_children);
    for (long c = 0; c < batch->n_children; c++) {
        const arrow *array = batch->children[c], *items = array->n_children ? array->children[0] : array;
        long size = sizes[c];
        if (array->n_children) {
            column in = {items->buffers[1], array->buffers[1], size};
            int32_t *offsets = (int32_t *)reserve(&free, (count + 1) * sizeof(int32_t));
            block[c] = (column){reserve(&free, items->length * size), offsets, size};
            fetch(in.offsets, array->length * sizeof(int32_t)), fetch(in.values, items->length * size);
            if (size == 4) take_lists(block[c], in, 4, array->length, order, count); /* as a constant */
            else take_lists(block[c], in, size, array->length, order, count);
            continue;
        }
        char *target = reserve(&free, count * size), *source = items->buffers[1];
        block[c] = (column){target, 0, size};
        fetch(source, array->length * size);
        if (size == 4) for (long i = 0; i < count; i++) memcpy(target + 4 * i, source + 4 * order[i], 4);
        else for (long i = 0; i < count; i++) memcpy(target + size * i, source + size * order[i], size);
    }
}

/* Returns the place of a row's first value in a column. */
static inline long place(const column *in, long row) { return in->offsets ? in->offsets[row] : row; }

/* Counts the values that the runs have in each of the chosen columns. */
void count_values(long *counts, const long *chosen, long columns, const run *runs, long run_count) {
    memset(counts, 0, columns * sizeof(long));
    for (const run *r = runs; r < runs + run_count; r++)
        for (long c = 0; c < columns; c++) {
            const column *in = r->columns + chosen[c];
            counts[c] += place(in, r->first + r->count) - place(in, r->first);
        }
}

/* Copies all the runs' values of the first chosen column, then those of the second, and so on. */
void copy_values(char *out, const long *chosen, long columns, const run *runs, long run_count) {
    for (long c = 0; c < columns; c++)
        for (const run *r = runs; r < runs + run_count; r++) {
            if (r + AHEAD < runs + run_count) { /* each run lies in another block, far from the last */
                const column *next = r[AHEAD].columns + chosen[c];
                fetch(next->values + place(next, r[AHEAD].first) * next->size, 8 * LINE);
            }
            const column *in = r->columns + chosen[c];
            long from = place(in, r->first), bytes = (place(in, r->first + r->count) - from) * in->size;
            memcpy(out, in->values + from * in->size, bytes);
            out += bytes;
        }
}

/* Copies the lengths of the chosen columns' lists, in the same order. */
void copy_lengths(int32_t *out, const long *chosen, long columns, const run *runs, long run_count) {
    for (long c = 0; c < columns; c++)
        for (const run *r = runs; r < runs + run_count; r++) {
            const int32_t *offsets = r->columns[chosen[c]].offsets + r->first;
            SIMD for (long i = 0; i < r->count; i++) out[i] = offsets[i + 1] - offsets[i];
            out += r->count;
        }
}
