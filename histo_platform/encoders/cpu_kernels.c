/* Everything between the matrix products of a transformer block, for CPUs with AVX-512 bfloat16.
 *
 * Op by op, each of these steps would be several passes over memory. Arithmetic is float32;
 * only what goes to or comes from a matrix product is bfloat16. Arrays are dense and row-major,
 * and every channel count is a multiple of 16. cpu_kernels.py builds and calls this file.
 */
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint16_t bf16;
typedef __m512 vec; /* 16 floats; GCC and Clang give it the arithmetic operators. */
enum { LANES = 16, MOST_HEAD_DIM = 64, MOST_HEAD_VECS = MOST_HEAD_DIM / LANES };

#define INLINE static inline __attribute__((always_inline))
#define splat _mm512_set1_ps
#define load _mm512_loadu_ps
#define store _mm512_storeu_ps

INLINE __m512i load_bits(const bf16 *from) {
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

INLINE vec load_bf16(const bf16 *from) { return (vec)_mm512_slli_epi32(load_bits(from), 16); }

INLINE void store_bf16(bf16 *to, vec values) {
    _mm256_storeu_si256((__m256i *)to, (__m256i)_mm512_cvtneps_pbh(values));
}

/* sum + a[0] * b[0] + a[1] * b[1] in each lane, where a lane holds a pair of bfloat16. */
INLINE vec add_pair_products(vec sum, __m512i a, __m512i b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE __m512i splat_pair(const void *pair) {
    int32_t bits;
    memcpy(&bits, pair, sizeof bits);
    return _mm512_set1_epi32(bits);
}

/* ---- GELU: x times the normal distribution function, which is a parabola on each of 32 pieces.
 * The outermost pieces are exactly 0 and 1. The error is below 1e-4 of x. */

enum { PIECES = 32 };
static const float GELU_REACH = 4.5f;
static float parabola[3][PIECES] __attribute__((aligned(64)));

__attribute__((constructor)) static void fit_parabolas(void) {
    for (int piece = 1; piece < PIECES - 1; piece++) {
        double at[3];
        for (int i = 0; i < 3; i++)
            at[i] = erfc(-((piece + i / 2.0) * 2 / PIECES - 1) * GELU_REACH / sqrt(2)) / 2;
        parabola[0][piece] = at[0];
        parabola[1][piece] = 4 * at[1] - 3 * at[0] - at[2];
        parabola[2][piece] = 2 * at[0] + 2 * at[2] - 4 * at[1];
    }
    parabola[0][PIECES - 1] = 1;
}

INLINE vec coefficient(int power, __m512i piece) {
    return _mm512_permutex2var_ps(load(parabola[power]), piece, load(parabola[power] + LANES));
}

INLINE vec gelu(vec x) {
    vec place = x * (PIECES / 2 / GELU_REACH) + PIECES / 2.0f;
    place = _mm512_min_ps(_mm512_max_ps(place, splat(0)), splat(PIECES - 1));
    __m512i piece = _mm512_cvttps_epi32(place);
    vec t = place - _mm512_cvtepi32_ps(piece);
    return x * ((coefficient(2, piece) * t + coefficient(1, piece)) * t + coefficient(0, piece));
}

void gelu_in_place(bf16 *restrict x, long count) {
    for (long i = 0; i < count; i += LANES) store_bf16(x + i, gelu(load_bf16(x + i)));
}

/* ---- The stem's input: for each pixel that a 3 x 3 convolution of stride 2 puts out, the 27
 * normalised values under it, padded to 32, so that the convolution becomes a matrix product.
 * pixels (height, width, 3); affine (2, 3); patches (ceil(height / 2), ceil(width / 2), 32). */

static void image_patches(const uint8_t *pixels, const float *affine, bf16 *patches, long height,
                          long width) {
    float scale[LANES], shift[LANES];
    for (int i = 0; i < LANES; i++) scale[i] = affine[i % 3], shift[i] = affine[3 + i % 3];
    for (long y = 0; y < height; y += 2)
        for (long x = 0; x < width; x += 2, patches += 32) {
            __mmask16 inside = (x > 0 ? 0007 : 0) | 0070 | (x + 1 < width ? 0700 : 0);
            /* Each row's store overwrites the zeros that end the one before; the last stops at 32. */
            for (long row = y - 1, at = 0; at < 27; row++, at += 9) {
                __mmask16 mask = row >= 0 && row < height ? inside : 0;
                __m128i bytes = _mm_maskz_loadu_epi8(mask, pixels + (row * width + x - 1) * 3);
                vec values = _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes));
                values = _mm512_maskz_fmadd_ps(mask, values, load(scale), load(shift));
                _mm256_mask_storeu_epi16(patches + at, 0x3fff, (__m256i)_mm512_cvtneps_pbh(values));
            }
        }
}

void first_patches(const uint8_t *pixels, const float *affine, bf16 *patches, long images,
                   long height, long width) {
    long per_image = (height + 1) / 2 * ((width + 1) / 2) * 32;
    for (long i = 0; i < images; i++)
        image_patches(pixels + i * height * width * 3, affine + i * 6, patches + i * per_image,
                      height, width);
}

/* ---- Layer norm. */

typedef struct { float mean, inverse_std; } moments;

INLINE moments row_moments(const float *x, long dim, float eps) {
    /* Measured from the first value, so that a large mean does not swamp the variance. */
    vec origin = splat(x[0]), sum = splat(0), squares = splat(0);
    for (long c = 0; c < dim; c += LANES) {
        vec offset = load(x + c) - origin;
        sum += offset, squares += offset * offset;
    }
    float mean = _mm512_reduce_add_ps(sum) / dim;
    float variance = _mm512_reduce_add_ps(squares) / dim - mean * mean;
    return (moments){x[0] + mean, 1 / sqrtf(variance + eps)};
}

INLINE void add_row(float *restrict x, const bf16 *restrict update, long dim) {
    for (long c = 0; c < dim; c += LANES) store(x + c, load(x + c) + load_bf16(update + c));
}

static void standardize_rows(const float *restrict x, bf16 *restrict out, long rows, long dim,
                             float eps) {
    /* All the moments first: a row's are a long chain, and those of several rows can overlap. */
    moments row[rows];
    for (long r = 0; r < rows; r++) row[r] = row_moments(x + r * dim, dim, eps);
    for (long r = 0; r < rows; r++)
        for (long c = r * dim; c < (r + 1) * dim; c += LANES)
            store_bf16(out + c, (load(x + c) - row[r].mean) * row[r].inverse_std);
}

/* x += update, and then update = x standardised; both (rows, dim). */
void add_and_standardize(float *x, bf16 *update, long rows, long dim, float eps) {
    for (long first = 0; first < rows; first += 8, x += 8 * dim, update += 8 * dim) {
        long count = rows - first < 8 ? rows - first : 8;
        add_row(x, update, count * dim);
        standardize_rows(x, update, count, dim, eps);
    }
}

/* ---- XCiT's local patch interaction, with the additions and norms on either side of it. */

/* Rows of `weights`, each of length dim. */
enum { NORM_SCALE, NORM_SHIFT, FIRST_TAPS, FIRST_BIAS = FIRST_TAPS + 9, MIDDLE_SCALE, MIDDLE_SHIFT,
       SECOND_TAPS, SECOND_BIAS = SECOND_TAPS + 9 };

/* One row of a depthwise 3 x 3 convolution, for 16 channels. `lines` are the three rows around it,
 * with a zero at each end. The first convolution stores its activation; the second adds to `out`. */
INLINE void convolve_row(float *const lines[3], const float *weights, float *out, long columns,
                         long dim, long c, int first) {
    const float *taps = weights + (first ? FIRST_TAPS : SECOND_TAPS) * dim + c;
    vec tap[9], bias = load(taps + 9 * dim), window[3][3];
    vec scale = load(weights + MIDDLE_SCALE * dim + c), shift = load(weights + MIDDLE_SHIFT * dim + c);
    for (int i = 0; i < 9; i++) tap[i] = load(taps + i * dim);
    for (int y = 0; y < 3; y++) window[y][1] = splat(0), window[y][2] = load(lines[y] + dim + c);
    for (long x = 0; x < columns; x++) {
        vec part[3];
        for (int y = 0; y < 3; y++) {
            window[y][0] = window[y][1], window[y][1] = window[y][2];
            window[y][2] = load(lines[y] + (x + 2) * dim + c);
            part[y] = (y ? splat(0) : bias) + window[y][0] * tap[3 * y] +
                      window[y][1] * tap[3 * y + 1] + window[y][2] * tap[3 * y + 2];
        }
        vec sum = part[0] + part[1] + part[2];
        float *to = out + x * dim + c;
        if (first) store(to, gelu(sum) * scale + shift);
        else store(to, load(to) + sum);
    }
}

/* x += update; x += local(norm(x)); update = x standardised. Both are (rows, columns, dim).
 * The steps follow one another down the image, a row apart, so each needs only its last three
 * rows: `scratch` is (6, columns + 2, dim). */
static void interact(float *x, bf16 *update, const float *weights, float *scratch, long rows,
                     long columns, long dim, float eps) {
    long row_size = columns * dim, line = row_size + 2 * dim;
    memset(scratch, 0, 6 * line * sizeof *scratch);
    float *normed[3] = {scratch, scratch + line, scratch + 2 * line};
    float *middle[3] = {scratch + 3 * line, scratch + 4 * line, scratch + 5 * line};
    for (long y = 0; y < rows + 2; y++) {
        float *oldest = normed[0];
        normed[0] = normed[1], normed[1] = normed[2], normed[2] = oldest;
        oldest = middle[0];
        middle[0] = middle[1], middle[1] = middle[2], middle[2] = oldest;
        if (y < rows) {
            float *row = x + y * row_size;
            moments token[columns];
            add_row(row, update + y * row_size, row_size);
            for (long i = 0; i < columns; i++) token[i] = row_moments(row + i * dim, dim, eps);
            for (long i = 0; i < columns; i++)
                for (long c = 0; c < dim; c += LANES) {
                    vec value = (load(row + i * dim + c) - token[i].mean) * token[i].inverse_std;
                    value = value * load(weights + NORM_SCALE * dim + c);
                    store(normed[2] + (i + 1) * dim + c, value + load(weights + NORM_SHIFT * dim + c));
                }
        } else {
            memset(normed[2], 0, line * sizeof *scratch);
        }
        if (y >= 1 && y <= rows)
            for (long c = 0; c < dim; c += LANES)
                convolve_row(normed, weights, middle[2] + dim, columns, dim, c, 1);
        else
            memset(middle[2], 0, line * sizeof *scratch);
        if (y >= 2) {
            float *row = x + (y - 2) * row_size;
            for (long c = 0; c < dim; c += LANES)
                convolve_row(middle, weights, row, columns, dim, c, 0);
            standardize_rows(row, update + (y - 2) * row_size, columns, dim, eps);
        }
    }
}

void interact_locally(float *x, bf16 *update, const float *weights, float *scratch, long images,
                      long rows, long columns, long dim, float eps) {
    for (long i = 0, size = rows * columns * dim; i < images; i++)
        interact(x + i * size, update + i * size, weights, scratch, rows, columns, dim, eps);
}

/* ---- Cross-covariance attention. */

INLINE vec exponential(vec x) { /* For x <= 0; relative error 4e-6. */
    vec power = _mm512_max_ps(splat(-100), x * (float)M_LOG2E);
    vec whole = _mm512_roundscale_ps(power, _MM_FROUND_TO_NEAREST_INT);
    vec rest = (power - whole) * (float)M_LN2, series = splat(1);
    for (int term = 5; term > 0; term--) series = 1 + series * rest * (1.0f / term);
    return _mm512_scalef_ps(series, whole);
}

/* One head of `vecs` x 16 channels. `pairs` has room for (ceil(tokens / 2), 2, vecs) vectors. */
INLINE void attend(const bf16 *qkv, float temperature, bf16 *out, __m512i_u *pairs, long tokens,
                   long dim, const int vecs) {
    const int width = vecs * LANES;
    long pair_count = (tokens + 1) / 2;

    /* Queries and keys with each two tokens interleaved, and their lengths over all tokens. */
    vec inverse_length[2][MOST_HEAD_VECS] = {0};
    for (long p = 0; p < pair_count; p++)
        for (int part = 0; part < 2; part++)
            for (int v = 0; v < vecs; v++) {
                const bf16 *from = qkv + (6 * p + part) * dim + v * LANES;
                __m512i pair = load_bits(from);
                if (2 * p + 1 < tokens) pair |= _mm512_slli_epi32(load_bits(from + 3 * dim), 16);
                pairs[(2 * p + part) * vecs + v] = pair;
                inverse_length[part][v] = add_pair_products(inverse_length[part][v], pair, pair);
            }
    for (int part = 0; part < 2; part++)
        for (int v = 0; v < vecs; v++)
            inverse_length[part][v] =
                1 / _mm512_max_ps(splat(1e-12f), _mm512_sqrt_ps(inverse_length[part][v]));

    /* score[key], with the queries along the lanes, so that the softmax needs no shuffling. */
    vec score[MOST_HEAD_DIM][MOST_HEAD_VECS], top[MOST_HEAD_VECS], total[MOST_HEAD_VECS] = {0};
    for (int v = 0; v < vecs; v++) top[v] = splat(-INFINITY);
    for (int key = 0; key < width; key += 4) {
        vec sum[4][MOST_HEAD_VECS] = {0};
        for (long p = 0; p < pair_count; p++)
            for (int k = 0; k < 4; k++) {
                __m512i keys = splat_pair((char *)(pairs + (2 * p + 1) * vecs) + 4 * (key + k));
                for (int v = 0; v < vecs; v++)
                    sum[k][v] = add_pair_products(sum[k][v], pairs[2 * p * vecs + v], keys);
            }
        for (int k = 0; k < 4; k++)
            for (int v = 0; v < vecs; v++) {
                float factor = temperature * inverse_length[1][key / LANES][key % LANES + k];
                score[key + k][v] = sum[k][v] * inverse_length[0][v] * factor;
                top[v] = _mm512_max_ps(top[v], score[key + k][v]);
            }
    }
    for (int key = 0; key < width; key++)
        for (int v = 0; v < vecs; v++) total[v] += score[key][v] = exponential(score[key][v] - top[v]);
    __m512i weight[MOST_HEAD_DIM / 2][MOST_HEAD_VECS];
    for (int key = 0; key < width; key += 2)
        for (int v = 0; v < vecs; v++) {
            bf16 rounded[2][LANES];
            for (int k = 0; k < 2; k++) store_bf16(rounded[k], score[key + k][v] / total[v]);
            weight[key / 2][v] = load_bits(rounded[0]) | _mm512_slli_epi32(load_bits(rounded[1]), 16);
        }

    for (long first = 0; first < tokens; first += 4) {
        vec sum[4][MOST_HEAD_VECS] = {0};
        long token[4]; /* Past the end, the last token is done again. */
        for (int t = 0; t < 4; t++) token[t] = first + t < tokens ? first + t : tokens - 1;
        for (int key = 0; key < width; key += 2)
            for (int t = 0; t < 4; t++) {
                __m512i values = splat_pair(qkv + (3 * token[t] + 2) * dim + key);
                for (int v = 0; v < vecs; v++)
                    sum[t][v] = add_pair_products(sum[t][v], weight[key / 2][v], values);
            }
        for (int t = 0; t < 4; t++)
            for (int v = 0; v < vecs; v++) store_bf16(out + token[t] * dim + v * LANES, sum[t][v]);
    }
}

/* qkv (images, tokens, 3, heads, width) -> out (images, tokens, dim), for heads of a width of 32,
 * 48 or 64 channels. `scratch` holds (tokens + 1) * width floats. */
void cross_covariance(const bf16 *qkv, const float *temperature, bf16 *out, void *scratch,
                      long images, long tokens, long dim, long heads) {
    long width = dim / heads;
    for (long i = 0; i < images; i++)
        for (long h = 0; h < heads; h++) {
            const bf16 *from = qkv + i * tokens * 3 * dim + h * width;
            bf16 *to = out + i * tokens * dim + h * width;
            /* A constant width lets the compiler keep the sums in registers. */
            if (width == 32) attend(from, temperature[h], to, scratch, tokens, dim, 2);
            if (width == 48) attend(from, temperature[h], to, scratch, tokens, dim, 3);
            if (width == 64) attend(from, temperature[h], to, scratch, tokens, dim, 4);
        }
}
