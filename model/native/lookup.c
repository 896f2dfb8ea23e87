/* Finds vocabulary keys, takes table rows of which some are in an overlay, and pools rows.
 *
 * The definitions are `search` in pipelines/features/encoder.py, `ChangedTable.take` and
 * `VocabularyIndex.correct` in pipelines/artifacts/overlay.py, and torch's `embedding_bag`.
 * pipelines/networks calls this.
 */
#include <stdint.h>
#include <string.h>

#define CHUNK 128 /* ids whose three reads from memory are each started together */
#define AHEAD 16  /* keys whose place in the filter is fetched before it is read */

typedef struct {
    const char *base, *changed;
    const int32_t *pages, *offsets;
    long rows, base_rows, row_bytes, page_bits;
} table;

/* Returns 1 if an id is out of range. */
int take(const table *t, const int64_t *ids, long count, char *out) {
    const int32_t *offset[CHUNK];
    const char *row[CHUNK];
    long size = t->row_bytes;
    for (; count > 0; count -= CHUNK, ids += CHUNK, out += CHUNK * size) {
        long n = count < CHUNK ? count : CHUNK;
        for (long i = 0; i < n; i++) {
            if (ids[i] < 0 || ids[i] >= t->rows) return 1;
            __builtin_prefetch(t->pages + (ids[i] >> t->page_bits));
        }
        for (long i = 0; i < n; i++) {
            offset[i] = t->offsets + (ids[i] + t->pages[ids[i] >> t->page_bits]);
            __builtin_prefetch(offset[i]);
        }
        for (long i = 0; i < n; i++) {
            long place = ids[i] + *offset[i], is_changed = place >= t->base_rows;
            row[i] = (is_changed ? t->changed : t->base) + (place - is_changed * t->base_rows) * size;
            __builtin_prefetch(row[i]), __builtin_prefetch(row[i] + size - 1);
        }
        if (size == 4) for (long i = 0; i < n; i++) memcpy(out + 4 * i, row[i], 4); /* with no call */
        else for (long i = 0; i < n; i++) memcpy(out + size * i, row[i], size);
    }
    return 0;
}

typedef struct {
    const int64_t *keys;
    const int32_t *ids;
    const int8_t *filter;
    long count, filter_mask, removed, unknown;
} vocabulary;

/* Corrects the ids that were found for some keys in the whole copy. */
int correct(const vocabulary *v, const int64_t *wanted, long count, int32_t *found) {
    for (long i = 0; i < count; i++) {
        if (i + AHEAD < count) __builtin_prefetch(v->filter + (wanted[i + AHEAD] & v->filter_mask));
        if (!v->filter[wanted[i] & v->filter_mask]) continue;
        const int64_t *key = v->keys; /* there is one, since the filter has passed */
        for (long n = v->count; n > 1; n -= n / 2) key += key[n / 2] <= wanted[i] ? n / 2 : 0;
        if (*key != wanted[i]) continue;
        int32_t id = v->ids[key - v->keys];
        found[i] = id == v->removed ? v->unknown : id;
    }
    return 0;
}

typedef struct { const int64_t *keys; const int32_t *ids; long count, unknown; } whole_vocabulary;

/* Keys are hashes, so a key's size says nearly where it lies. Two corrections bring that guess within
 * a few places, with the reads of a whole chunk of keys under way together. */
int search(const whole_vocabulary *v, const int64_t *wanted, long count, int32_t *found) {
    const int64_t *keys = v->keys;
    long last = v->count - 1, at[CHUNK];
    double density = v->count * 0x1p-64;
    for (; count > 0; count -= CHUNK, wanted += CHUNK, found += CHUNK) {
        long n = count < CHUNK ? count : CHUNK;
        for (int turn = 0; turn < 3; turn++)
            for (long i = 0; i < n; i++) {
                long guess = turn ? at[i] + (long)(((double)wanted[i] - keys[at[i]]) * density)
                                  : (long)((wanted[i] + 0x1p63) * density);
                at[i] = guess < 0 ? 0 : guess > last ? last : guess;
                __builtin_prefetch(keys + at[i]);
            }
        for (long i = 0; i < n; i++) {
            long low, high; /* widened until they enclose the key */
            for (long reach = 8;; reach *= 4) {
                low = at[i] > reach ? at[i] - reach : 0, high = at[i] + reach < last ? at[i] + reach : last;
                if ((!low || keys[low] <= wanted[i]) && (high == last || keys[high] > wanted[i])) break;
            }
            const int64_t *key = keys + low;
            for (long size = high - low + 1; size > 1; size -= size / 2) key += key[size / 2] <= wanted[i] ? size / 2 : 0;
            at[i] = key - keys;
            __builtin_prefetch(v->ids + at[i]);
        }
        for (long i = 0; i < n; i++) found[i] = keys[at[i]] == wanted[i] ? v->ids[at[i]] : v->unknown;
    }
    return 0;
}

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

/* Sums each bag's weighted vectors into `out`, which is (rows, all_bags, width). The vectors come bag
 * by bag, `lengths` is (bags, rows), and `places` says which of all the bags each is. */
int pool(const float *vectors, const float *weights, const int32_t *lengths, const int64_t *places,
         long bags, long rows, long all_bags, long width, float *out) {
    for (long bag = 0; bag < bags; bag++)
        for (long r = 0; r < rows; r++) {
            float *sum = out + (r * all_bags + places[bag]) * width;
            long length = *lengths++, c = 0;
            __builtin_prefetch(sum + 8 * all_bags * width, 1);
            for (; c + 4 <= width; c += 4) {
                four some = {0};
                for (long k = 0; k < length; k++) some += weights[k] * *(const four *)(vectors + k * width + c);
                *(four *)(sum + c) = some;
            }
            for (; c < width; c++) {
                float one = 0;
                for (long k = 0; k < length; k++) one += weights[k] * vectors[k * width + c];
                sum[c] = one;
            }
            vectors += length * width, weights += length;
        }
    return 0;
}
