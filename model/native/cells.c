/* Encodes a request's plain cells, straight from the Python objects that hold them.
 *
 * The kinds in pipelines/features are the definition. A cell that they would clean or reject is not
 * plain, and its field is left to them. pipelines/scoring/plain_cells.py calls this, holding the GIL.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC optimize("fp-contract=off") /* NumPy rounds each product */

/* The part of Python's stable ABI that is used here, so that no header is needed. */
typedef struct object { long references; const struct object *type; } object;
extern object PyUnicode_Type, PyLong_Type, PyFloat_Type;
extern object _Py_NoneStruct, _Py_TrueStruct, _Py_FalseStruct;
object *PyList_GetItem(object *, long), *PyDict_GetItem(object *, object *);
const char *PyUnicode_AsUTF8AndSize(object *, long *);
long long PyLong_AsLongLongAndOverflow(object *, int *);
double PyFloat_AsDouble(object *);
void PyErr_Clear(void);

enum { MISSING, UNKNOWN, FIRST_ID };                          /* as in bags.py */
enum { IDS, INTERPOLATED, BUCKETS, CONTINUOUS, LOG_SQUARED }; /* as in plain_cells.py */
#define LONGEST 1024 /* bytes in a plain id */
#define AHEAD 8      /* cells that are fetched early */
#define LARGEST 1e100
#define CLIP 10.0

typedef struct {
    object *column;
    long encoding, is_logged, narrows, buckets, mark_count, edge_count;
    uint64_t table;
    double mean, deviation;
    const void *marks; /* for a missing value: hashes of text, or numbers */
    const double *edges;
} field;

/* The arrays lie in one buffer. A row has at most two ids in each field. */
typedef struct {
    long id_count, key_count, truth_count, failures;
    int64_t *ids, *keys, *places; /* the id at places[k] is for the vocabulary to give keys[k] */
    int64_t *truths;              /* the places of ids that have another spelling to try */
    int64_t *sizes;               /* each field's number of ids, or -1 if it is not plain */
    float *weights, *numbers;
    int32_t *lengths;
} output;

static uint64_t mix(uint64_t z) {
    z += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
}

static uint64_t combine(uint64_t first, uint64_t second) { return mix(mix(first) ^ second); }

static inline uint64_t hash_text(const char *text, long size) {
    uint64_t sum = 0;
    for (long at = 0; at < size; at += 8) {
        uint64_t word = 0;
        if (at + 8 <= size) memcpy(&word, text + at, 8);
        else for (long i = at; i < size; i++) word |= (uint64_t)(uint8_t)text[i] << 8 * (i - at);
        sum += combine(at / 8, word);
    }
    return combine(sum, size);
}

/* Says whether the text is one of the words, each of which ends in a space. */
static inline int is_among(const char *text, long size, const char *words) {
    if (size > 5 || !strchr(words, *text)) return 0;
    for (const char *end; *words; words = end + 1)
        if ((end = strchr(words, ' ')) - words == size && !memcmp(text, words, size)) return 1;
    return 0;
}

/* A word has only letters, digits and `_`. Other marks may spell a number, a time or a UUID in
 * capitals, none of which has a small letter but e. Some bytes may be cleaned in any text. */
enum { MARK = 1, SMALL = 2, CLEANED = 4 };
static const uint8_t CLASSES[256] = {
    [0 ... 255] = CLEANED, [' ' ... '~'] = MARK, ['0' ... '9'] = 0, ['A' ... 'Z'] = 0, ['_'] = 0,
    ['a' ... 'z'] = SMALL, ['e'] = 0,
    ['['] = CLEANED, ['{'] = CLEANED, ['\''] = CLEANED, ['\\'] = CLEANED, [','] = CLEANED,
};

static int is_plain(const char *text, long size) {
    int found = 0;
    for (long i = 0; i < size; i++) found |= CLASSES[(uint8_t)text[i]];
    if (!(found & ~SMALL)) return !is_among(text, size, "NULL null None nan NaN NaT True TRUE False FALSE ");
    return found == (MARK | SMALL) && text[0] != ' ' && text[size - 1] != ' ';
}

/* Writes a number backwards from `end`, and returns where it starts. */
static const char *print_whole(char *end, int64_t number) {
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--end = '0' + rest % 10; while (rest /= 10);
    if (number < 0) *--end = '-';
    return end;
}

static void add_id(output *out, int64_t id, double weight) {
    out->weights[out->id_count] = weight, out->ids[out->id_count++] = id;
}

static inline void add_text(output *out, const field *f, const char *text, long size) {
    uint64_t hash = hash_text(text, size);
    int is_missing = !size;
    for (long i = 0; f->encoding == IDS && i < f->mark_count; i++)
        is_missing |= hash == ((const uint64_t *)f->marks)[i];
    if (is_missing || f->buckets) {
        add_id(out, is_missing ? MISSING : FIRST_ID + hash % f->buckets, 1);
        return;
    }
    if (is_among(text, size, "0 1 t f true false ")) out->truths[out->truth_count++] = out->id_count;
    out->places[out->key_count] = out->id_count;
    out->keys[out->key_count++] = combine(hash, f->table);
    add_id(out, UNKNOWN, 1);
}

/* These two return 0 if the cell is not plain. */
static int add_category(output *out, const field *f, object *cell) {
    char digits[24], *end = digits + sizeof digits;
    const char *text = "";
    long size = 0;
    if (cell->type == &PyUnicode_Type) {
        if (!(text = PyUnicode_AsUTF8AndSize(cell, &size))) return PyErr_Clear(), 0;
        if (size > LONGEST || !is_plain(text, size)) return 0;
    } else if (cell->type == &PyLong_Type) {
        int overflows;
        text = print_whole(end, PyLong_AsLongLongAndOverflow(cell, &overflows)), size = end - text;
        if (overflows) return 0;
    } else if (cell == &_Py_TrueStruct || cell == &_Py_FalseStruct) {
        size = strlen(text = cell == &_Py_TrueStruct ? "true" : "false");
    } else if (cell != &_Py_NoneStruct) return 0;
    add_text(out, f, text, size);
    return 1;
}

/* Gives the short decimal that a widened float32 stands for, as `narrowed` in numbers.py does. */
static double narrowed(double number) {
    double single = (float)number;
    if (!(fabs(number) < 0x1p23) || single == floor(single)) return number;
    if (fabs(number) < 1000 && 8 * number == floor(8 * number)) return number;
    if (fabs(number - single) > 5.1e-15 * fabs(single) && number != rint(single * 1e10) / 1e10)
        return number;
    char text[32];
    for (int decimals = 5;; decimals++) { /* a shorter form only lacks trailing zeros */
        snprintf(text, sizeof text, "%.*e", decimals, single);
        if (strtof(text, 0) == single) return strtod(text, 0);
    }
}

static long edges_reached(const field *f, double number) {
    if (!f->edge_count) return 0;
    const double *edge = f->edges;
    for (long n = f->edge_count; n > 1; n -= n / 2) edge += edge[n / 2] <= number ? n / 2 : 0;
    return edge - f->edges + (*edge <= number);
}

static int add_number(output *out, const field *f, object *cell) {
    double number = NAN;
    if (cell->type == &PyLong_Type) {
        int overflows;
        number = PyLong_AsLongLongAndOverflow(cell, &overflows);
        if (overflows) return 0;
    } else if (cell->type == &PyFloat_Type) {
        number = PyFloat_AsDouble(cell);
        if (fabs(number) > LARGEST || (number && fabs(number) < 1e-37)) return 0;
        if (f->narrows) number = narrowed(number);
    } else if (cell != &_Py_NoneStruct) return 0;
    for (long i = 0; i < f->mark_count; i++)
        if (number == ((const double *)f->marks)[i]) number = NAN;
    if (isnan(number)) return *out->numbers++ = NAN, add_id(out, MISSING, 1), 1;

    double value = f->is_logged ? copysign(log1p(fabs(number)), number) : number;
    double score = (value - f->mean) / f->deviation;
    *out->numbers++ = score = score < -CLIP ? -CLIP : score > CLIP ? CLIP : score;
    long reached = edges_reached(f, number);
    if (f->encoding == CONTINUOUS) add_id(out, FIRST_ID, score);
    if (f->encoding == BUCKETS) add_id(out, FIRST_ID + reached, 1);
    if (f->encoding == LOG_SQUARED) {
        char digits[24], *end = digits + sizeof digits;
        double bucket = number > 2 ? log(number) * log(number) : fmax(number, -0x1p62);
        const char *text = print_whole(end, bucket);
        add_text(out, f, text, end - text);
    }
    if (f->encoding == INTERPOLATED) {
        double place = reached ? reached - 1 : 0;
        if (reached && reached < f->edge_count) {
            const double *knot = f->edges + reached - 1;
            if (number > *knot) place += 1 / (knot[1] - knot[0]) * (number - knot[0]);
        }
        if (!isfinite(place)) return 0;
        long lower = place;
        add_id(out, FIRST_ID + lower, 1 - (place - lower));
        if (place > lower) add_id(out, FIRST_ID + lower + 1, place - lower);
    }
    return 1;
}

/* Lists the cells field by field. Rows are read in the order in which they lie in memory. */
static int gather(object **cells, const field *fields, long count, object *given, long by_column, long rows) {
    for (long f = 0; by_column && f < count; f++) {
        object *column = PyDict_GetItem(given, fields[f].column);
        for (long r = 0; r < rows; r++)
            if (!column || !(cells[f * rows + r] = PyList_GetItem(column, r))) return 0;
    }
    for (long r = 0; !by_column && r < rows; r++) {
        object *row = PyList_GetItem(given, r);
        if (!row) return 0;
        for (long f = 0; f < count; f++) {
            object *cell = PyDict_GetItem(row, fields[f].column);
            cells[f * rows + r] = cell ? cell : &_Py_NoneStruct;
        }
    }
    return 1;
}

/* `given` is a list of dicts or, with `by_column`, a dict of lists. `buffer` gets the four counts of
 * `output`, and then its arrays in order. Returns 1 if another thread has changed `given`. */
int encode(const field *fields, long count, object *given, long by_column, long rows, int64_t *buffer) {
    long n = count * rows;
    output out = {.ids = buffer + 4};
    out.keys = out.ids + 2 * n, out.places = out.keys + n, out.truths = out.places + n;
    out.sizes = out.truths + n, out.weights = (float *)(out.sizes + count);
    out.numbers = out.weights + 2 * n, out.lengths = (int32_t *)(out.numbers + n);
    object **cells = (object **)out.truths; /* a truth takes the place only of a cell that was read */
    if (!gather(cells, fields, count, given, by_column, rows)) return PyErr_Clear(), 1;
    for (const field *f = fields; f < fields + count; f++, cells += rows) {
        long first = out.id_count, r = 0;
        for (; r < rows; r++) {
            if (r + AHEAD < rows) __builtin_prefetch(cells[r + AHEAD]), __builtin_prefetch(cells[r + AHEAD] + 3);
            long before = out.id_count;
            if (!(f->encoding == IDS ? add_category(&out, f, cells[r]) : add_number(&out, f, cells[r]))) break;
            *out.lengths++ = out.id_count - before;
        }
        *out.sizes++ = r < rows ? -1 : out.id_count - first;
        out.failures += r < rows;
    }
    memcpy(buffer, &out, 4 * sizeof(long));
    return 0;
}
