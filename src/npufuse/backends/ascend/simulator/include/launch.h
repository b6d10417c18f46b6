/* The C entry point that every kernel built for the simulator exports. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  uint64_t address, bytes;
} NpufuseRange;

typedef struct {
  uint64_t bytes_read, bytes_written, transfers, vector_instructions, scalar_accesses, peak_ub_bytes;
  uint64_t* work; /* The caller's array, for the bytes that each block moves. */
} NpufuseCounts;

typedef struct {
  const char* name;
  double cycles;
} NpufuseRate;

/* The time model's constants, and then its results, which start at zero. The arrays have an entry for each block. */
typedef struct {
  double instruction_cycles, transfer_cycles, bytes_per_cycle;
  const NpufuseRate* rates;
  size_t rate_count;
  double *cycles, *vector_cycles;
  uint64_t repeats, conflicts;
} NpufuseTiming;

/* Runs the blocks one after another. Returns 0, or 1 with "rule: detail" in `message`.
   Memory that is writable but not readable counts as uninitialised. `counts` and `timing` may be NULL. */
__attribute__((visibility("default"))) int npufuse_sim_launch(
    uint32_t blocks, const void* arguments, size_t argument_bytes, const NpufuseRange* readable, size_t readable_count,
    const NpufuseRange* writable, size_t writable_count, NpufuseCounts* counts, NpufuseTiming* timing,
    char* message, size_t message_size);

#ifdef __cplusplus
}
#endif
