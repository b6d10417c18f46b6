// Running results of reductions. For each NAME, such as sum_f32 or max_i64, there is:
//
//   accumulator_NAME           the accumulator, with one running result per lane
//   start_NAME()               an empty one
//   fold_NAME(state, v, t)     takes in the live lanes of a vector
//   lanes_NAME(state)          each lane's own result, for a column reduction
//   across_NAME(state)         the result over all lanes, in every lane, for a row reduction
//   merge_NAME                 how the runtime combines the accumulators of several threads
#pragma once
#include "box.h"
#include "vector.h"

#define ACCUMULATE static inline __attribute__((always_inline))
#define LANES_OF(v) ((int)(sizeof(v) / sizeof(v[0])))

// `v` with each lane exchanged for the one `distance` away. `index` is an integer vector of the same shape.
#ifdef __clang__
#define EXCHANGE(v, distance, index)                                                   \
    ({                                                                                 \
        __typeof__(v) exchanged = v;                                                   \
        _Pragma("unroll") for (int i = 0; i < LANES_OF(v); i++) exchanged[i] = v[i ^ distance]; \
        exchanged;                                                                     \
    })
#else
static const int32_t lane_numbers_32[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
static const int64_t lane_numbers_64[8] = {0, 1, 2, 3, 4, 5, 6, 7};
#define EXCHANGE(v, distance, index)                                                                           \
    ({                                                                                                         \
        index numbers;                                                                                         \
        __builtin_memcpy(&numbers, sizeof(v[0]) == 4 ? (void *)lane_numbers_32 : (void *)lane_numbers_64, sizeof(v)); \
        __builtin_shuffle(v, numbers ^ distance);                                                              \
    })
#endif

// Leaves the combination of all lanes in each of them.
#define BUTTERFLY(v, combine, index)                                  \
    do {                                                              \
        if (LANES_OF(v) > 8) v = combine(v, EXCHANGE(v, 8, index));   \
        if (LANES_OF(v) > 4) v = combine(v, EXCHANGE(v, 4, index));   \
        if (LANES_OF(v) > 2) v = combine(v, EXCHANGE(v, 2, index));   \
        if (LANES_OF(v) > 1) v = combine(v, EXCHANGE(v, 1, index));   \
    } while (0)

// Gives every cooperating thread the result of all their rows' parts. The copy lets `state` stay in registers.
#define MERGE_ROW(box, state, kind)                          \
    if (__builtin_expect(box->merge != 0, 0)) {              \
        __typeof__(state) partial = state;                   \
        box->merge(box, &partial, sizeof partial, kind);     \
        state = partial;                                     \
    }

#define MERGE_COLUMNS(box, states, columns, kind) \
    if (box->merge) box->merge(box, states, (columns + LANES - 1) / LANES * sizeof *states, kind)

// A per-row value for each row of a batch, whose rows have at most BATCH_VECTORS between them.
#define ROWS(T, Lane) union { v_##T all; s_##Lane lane[LANES]; }
#define SET_ROW(rows, b, v) rows.lane[b] = ((__typeof__(rows)){v}).lane[0]
#define BATCH_VECTORS 128

// Threads that share each row have parts of different lengths, but must merge in the same order.
ACCUMULATE int64_t rows_in_batch(int64_t row_vectors, int is_shared) {
    if (row_vectors * 2 > BATCH_VECTORS || is_shared) return 1;
    return row_vectors * LANES <= BATCH_VECTORS ? LANES : BATCH_VECTORS / row_vectors;
}

// A reduction that makes no rounding error, and so needs nothing but a vector of its own type.
#define EXACT(name, T, combine, identity, index, kind)                                       \
    typedef v_##T accumulator_##name;                                                              \
    static const merge_t merge_##name = kind;                                                \
    ACCUMULATE v_##T start_##name(void) { return splat_##T(identity); }                      \
    ACCUMULATE v_##T fold_##name(v_##T state, v_##T v, tail_t t) {                           \
        return combine(live_or_##T(t, v, start_##name()), state);                            \
    }                                                                                        \
    ACCUMULATE v_##T lanes_##name(v_##T state) { return state; }                             \
    ACCUMULATE v_##T across_##name(v_##T state) {                                            \
        BUTTERFLY(state, combine, index);                                                    \
        return state;                                                                        \
    }

EXACT(sum_i32, i32, add_i32, 0, v_i32, SUM_I32)
EXACT(max_i32, i32, max_i32, INT32_MIN, v_i32, MAX_I32)
EXACT(min_i32, i32, min_i32, INT32_MAX, v_i32, MIN_I32)
EXACT(max_f32, f32, max_f32, -__builtin_inff(), v_i32, MAX_F32)
EXACT(min_f32, f32, min_f32, __builtin_inff(), v_i32, MIN_F32)

static const merge_t merge_sum_f32 = SUM_F64, merge_sum_f64 = SUM_F64;

#ifdef NPUFUSE_64_BIT

EXACT(sum_i64, i64, add_i64, 0, v_i64, SUM_I64)
EXACT(max_i64, i64, max_i64, INT64_MIN, v_i64, MAX_I64)
EXACT(min_i64, i64, min_i64, INT64_MAX, v_i64, MIN_I64)
EXACT(max_f64, f64, max_f64, -__builtin_inf(), v_i64, MAX_F64)
EXACT(min_f64, f64, min_f64, __builtin_inf(), v_i64, MIN_F64)

// No wider type is at hand for doubles, so the rounding error of each addition is summed beside them (Knuth's two-sum).
typedef struct {
    v_f64 sum, error;
} accumulator_sum_f64;

ACCUMULATE accumulator_sum_f64 add_with_error(accumulator_sum_f64 state, v_f64 v) {
    const v_f64 sum = state.sum + v, taken = sum - state.sum;
    return (accumulator_sum_f64){sum, state.error + ((state.sum - (sum - taken)) + (v - taken))};
}
ACCUMULATE accumulator_sum_f64 start_sum_f64(void) { return (accumulator_sum_f64){splat_f64(0), splat_f64(0)}; }
ACCUMULATE accumulator_sum_f64 fold_sum_f64(accumulator_sum_f64 state, v_f64 v, tail_t t) {
    return add_with_error(state, live_or_f64(t, v, splat_f64(0)));
}
ACCUMULATE v_f64 lanes_sum_f64(accumulator_sum_f64 state) {
    // An infinite sum makes its error NaN.
    return state.sum + where_f64(eq_f64(state.error, state.error), state.error, splat_f64(0));
}
ACCUMULATE v_f64 across_sum_f64(accumulator_sum_f64 state) {
    accumulator_sum_f64 all = start_sum_f64();
    for (int i = 0; i < LANES; i++) {
        all = add_with_error(all, splat_f64(state.sum[i]));
        all.error += state.error[i];
    }
    return lanes_sum_f64(all);
}

typedef v_f64 accumulator_sum_f32;

ACCUMULATE v_f64 start_sum_f32(void) { return splat_f64(0); }
ACCUMULATE v_f64 fold_sum_f32(v_f64 state, v_f32 v, tail_t t) {
    return state + cast_f32_f64(live_or_f32(t, v, splat_f32(0)));
}
ACCUMULATE v_f32 lanes_sum_f32(v_f64 state) { return cast_f64_f32(state); }
ACCUMULATE v_f32 across_sum_f32(v_f64 state) {
    BUTTERFLY(state, add_f64, v_i64);
    return cast_f64_f32(state);
}

#else

// Floats are summed in doubles, which take two registers.
typedef double half_f64 __attribute__((vector_size(LANES * 4)));
typedef int64_t half_i64 __attribute__((vector_size(LANES * 4)));
typedef double whole_f64 __attribute__((vector_size(LANES * 8)));
typedef struct {
    half_f64 low, high;
} accumulator_sum_f32;
typedef union {
    whole_f64 whole;
    accumulator_sum_f32 halves;
} doubles_t;

ACCUMULATE half_f64 add_halves(half_f64 a, half_f64 b) { return a + b; }
ACCUMULATE accumulator_sum_f32 start_sum_f32(void) { return (accumulator_sum_f32){{0}, {0}}; }
ACCUMULATE accumulator_sum_f32 fold_sum_f32(accumulator_sum_f32 state, v_f32 v, tail_t t) {
    const doubles_t wide = {__builtin_convertvector(live_or_f32(t, v, splat_f32(0)), whole_f64)};
    return (accumulator_sum_f32){state.low + wide.halves.low, state.high + wide.halves.high};
}
ACCUMULATE v_f32 lanes_sum_f32(accumulator_sum_f32 state) {
    const doubles_t wide = {.halves = state};
    return __builtin_convertvector(wide.whole, v_f32);
}
ACCUMULATE v_f32 across_sum_f32(accumulator_sum_f32 state) {
    half_f64 sum = state.low + state.high;
    BUTTERFLY(sum, add_halves, half_i64);
    return splat_f32((float)sum[0]);
}

#endif
