/* Looks up table rows and vocabulary keys, of which some are in an overlay.
 *
 * `ChangedTable.take` and `VocabularyIndex.correct` in pipelines/artifacts/overlay.py are the
 * definitions, and pipelines/networks/changed_tables.py calls this.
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
