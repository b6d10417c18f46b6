// Index values and indexed loads.
#pragma once

#include "vector.h"

#define IOTA(T, first, step) \
    add_##T(splat_##T(first), mul_##T(INDEX_AS_##T((v_i32){EACH_LANE(LANE_INDEX)}), splat_##T(step)))
#define INDEX_AS_i32(v) v
#define INDEX_AS_i64(v) cast_i32_i64(v)

#define LANES_AS_ARRAY(T, v) ((union { v_##T all; s_##T lane[LANES]; }){v}).lane

// The elements of type T that lie `offsets`, of type O, past those of a strided load. A dead lane's offset is garbage.
#define TAKE(T, O, p, step, offsets, t)                                                                      \
    ({                                                                                                       \
        const s_##O *const at = LANES_AS_ARRAY(O, offsets);                                                  \
        s_##T taken[LANES] = {0};                                                                            \
        for (int lane = 0; lane < TAIL_COUNT(t); lane++) taken[lane] = (p)[lane * (step) + at[lane]];        \
        load_##T(taken, FULL_TAIL);                                                                          \
    })
