/* Copies rows of a table that has some of them in an overlay.
 *
 * `ChangedTable.take` in pipelines/artifacts/overlay.py is the definition, and
 * pipelines/networks/changed_tables.py calls this.
 */
#include <stdint.h>
#include <string.h>

#define CHUNK 128 /* ids whose three reads from memory are each started together */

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
