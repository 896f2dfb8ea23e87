/* The matrix product that the CPU kernels share, on sums that stay in registers. */
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define WIDTH (2 * LANES) /* floats in a row */
#define ROWS 6            /* with WIDTH, twelve sums */
#define UNROLLED _Pragma("GCC unroll 6")

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef struct __attribute__((may_alias)) { vec lo, hi; } row;

enum { GAIN = 1, HALF = 2 }; /* add to `out`; use only the `lo` of each row */

static long least(long x, long y) { return x < y ? x : y; }
static long padded(long x, long unit) { return (x + unit - 1) / unit * unit; }

/* For i < ROWS, out[i * step] is the sum over k < count of w[i * across + k * along] * in[k]. */
static inline __attribute__((always_inline)) void tile(row *out, long step, int mode, const float *w,
                                                       long across, long along, const row *in,
                                                       long count) {
    vec lo[ROWS] = {0}, hi[ROWS] = {0};
    if (mode & GAIN) UNROLLED for (int i = 0; i < ROWS; i++) __builtin_prefetch(out + i * step, 1);
    for (long k = 0; k < count; k++) { /* if this is unrolled, GCC moves sums to the stack */
        vec x = in[k].lo, y = in[k].hi;
        UNROLLED for (int i = 0; i < ROWS; i++) {
            lo[i] += w[i * across + k * along] * x;
            if (!(mode & HALF)) hi[i] += w[i * across + k * along] * y;
        }
    }
    UNROLLED for (int i = 0; i < ROWS; i++) {
        if (mode & GAIN) lo[i] += out[i * step].lo, hi[i] += out[i * step].hi;
        out[i * step].lo = lo[i], out[i * step].hi = hi[i];
    }
}

int panel_width(void) { return WIDTH; }
