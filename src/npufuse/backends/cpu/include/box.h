// What the runtime hands to a kernel: a box-shaped part of its loop nest, to run on the calling thread.
#pragma once
#include <stdint.h>

// split.py repeats those that it needs.
#define MAX_RANK 8
#define MAX_OPERANDS 36
#define GRANULE 16  // The last axis is cut at multiples of this, so that a cut splits no vector.
#define SCRATCH_BYTES (512 << 10)
#define COLUMN_SUM_BYTES (256 << 10)  // The end of the scratch, in a kernel that has column sums.

typedef union {
    double real;
    int64_t whole;
} scalar_t;

// How the partial results of several threads combine, lane by lane.
typedef enum {
    SUM_F64, SUM_I32, SUM_I64, MAX_F32, MAX_F64, MAX_I32, MAX_I64, MIN_F32, MIN_F64, MIN_I32, MIN_I64
} merge_t;

typedef struct box {
    int64_t sizes[MAX_RANK];
    void *data[MAX_OPERANDS];  // Each operand's first element within the box.
    const int64_t *strides;    // In elements, operand by operand.
    const int64_t *leads;      // For each operand, how many elements ahead to prefetch.
    const scalar_t *scalars;
    void *scratch;  // SCRATCH_BYTES that belong to this thread.
    // Set when threads share an axis that is summed over. All of them call it, and each gets the combined result.
    void (*merge)(const struct box *, void *partial, int64_t bytes, merge_t);
    void **partials;
    int streams;  // Whether results that are only written bypass the cache.
    int leader;   // Whether this thread writes the combined results.
} box_t;
