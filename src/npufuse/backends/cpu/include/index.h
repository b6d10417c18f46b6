// Index values and indexed loads.
#pragma once

#include "vector.h"

#define IOTA(T, first, step) \
    add_##T(splat_##T(first), mul_##T(INDEX_AS_##T((v_i32){EACH_LANE(LANE_INDEX)}), splat_##T(step)))
#define INDEX_AS_i32(v) v
#define INDEX_AS_i64(v) cast_i32_i64(v)

#define LANES_AS_ARRAY(T, v) ((union { v_##T all; s_##T lane[LANES]; }){v}).lane

// The elements of type T that lie `offsets`, of type O, past those of a strided load. A dead lane's offset is garbage.
#define TAKE(T, B, O, p, step, offsets, t)                                                                   \
    ({                                                                                                       \
        const s_##T *const table = p;                                                                        \
        const int64_t lane_step = step;                                                                      \
        const s_##O *const at = LANES_AS_ARRAY(O, offsets);                                                  \
        RARELY(t != FULL_TAIL)                ? TAKE_PART(T, t)                                              \
        : ADVANCE_BY(O, offsets, 1 - (step))  ? load_##T(table + at[0], FULL_TAIL)                           \
        : TAKE_WHOLE##B(T, B, ADVANCE_BY(O, offsets, -1 - (step)));                                          \
    })
// A roll, a flip or a reflection reads most vectors' elements side by side, in one direction or the other. Their
// offsets have 32 bits, and those from an index tensor are spared the test.
#define ADVANCE_BY(O, offsets, pace) \
    (sizeof *at == 4 && (uint64_t)lane_step <= 1 && !any_lane(~eq_##O(offsets, IOTA(O, at[0], pace))))
#define REVERSED_LANE(i) forwards[LANES - 1 - i]
#define REVERSED_INDEX(i) LANES - 1 - i
#ifdef __clang__
#define REVERSED_LANES(B) (packed##B){EACH_LANE(REVERSED_LANE)}
#else
#define REVERSED_LANES(B) __builtin_shuffle(forwards, (packed##B){EACH_LANE(REVERSED_INDEX)})
#endif

#define TAKE_PART(T, t)                                                                                      \
    ({                                                                                                       \
        s_##T taken[LANES] = {0};                                                                            \
        for (int i = 0; i < TAIL_COUNT(t); i++) taken[i] = table[i * lane_step + at[i]];                     \
        load_##T(taken, FULL_TAIL);                                                                          \
    })

// As in a strided load, narrow lanes are joined in general registers.
#define TAKE_LANE(i) quads[i * sizeof *raw / 8] |= (uint64_t)raw[i * lane_step + at[i]] << i * sizeof *raw % 8 * 8
#define TAKE_JOINED(T, B, is_reversed)                                                                       \
    ({                                                                                                       \
        const raw##B *const raw = (const raw##B *)table;                                                     \
        packed##B whole;                                                                                     \
        if (is_reversed) {                                                                                   \
            const packed##B forwards = read##B(raw + at[0] - (LANES - 1), FULL_TAIL);                        \
            whole = REVERSED_LANES(B);                                                                       \
        } else {                                                                                             \
            uint64_t quads[8] = {0};                                                                         \
            OPAQUE_MEMORY(at);                                                                               \
            EACH_LANE(TAKE_LANE);                                                                            \
            whole = (packed##B)JOINED(sizeof(packed##B), quads);                                             \
        }                                                                                                    \
        unpack_##T(whole);                                                                                   \
    })
#define TAKE_WHOLE8 TAKE_JOINED
#define TAKE_WHOLE16 TAKE_JOINED
#define TAKE_WHOLE32 TAKE_JOINED
#define TAKE_WHOLE64(T, B, is_reversed) TAKE_PART(T, FULL_TAIL)

// Loading the offsets one by one is quicker than extracting them from a register.
#define OPAQUE_MEMORY(lanes) __asm__("" : "+m"(*(char(*)[LANES * sizeof *lanes])lanes))
