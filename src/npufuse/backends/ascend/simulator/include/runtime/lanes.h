// Turns the count, or the mask, repeats and strides, of a vector instruction into runs of adjacent elements.
#pragma once

#include "numbers.h"

#pragma GCC visibility push(hidden)

namespace sim {

struct Run {
  int64_t lane;       // Counted across repeats, masked or not.
  int64_t count;
  int64_t offset[3];  // In bytes, for the destination and each source.
};

// The checked operands of a vector instruction, and the elements that it visits. Any operand may be null.
struct Walk {
  Walk(const Lanes& lanes, const Local* dst, const Local* src0, const Local* src1);

  // A source is the destination element for element, or is apart from it. With `accumulates`, the second source may
  // also be the destination of the repeat before.
  void requireNoOverlap(bool accumulates = false) const;
  void declareAccesses() const;
  void time(bool readsDestination = false) const;
  Stream stream(int operand) const;
  int64_t extent(int operand) const;

  uint8_t* data(const Run& run, int operand) const { return operands[operand].data + run.offset[operand]; }
  uint8_t* undefined(const Run& run, int operand) const { return operands[operand].undefined + run.offset[operand]; }

  const Lanes& lanes;
  Operand operands[3];
  int64_t sizes[3] = {};  // Zero for an operand that is absent.
  int64_t perRepeat;
  std::vector<Run> runs;  // None is longer than CHUNK.
};

// A scalar operand, spread over as many elements as a run can have.
struct Spread {
  Spread(const void* scalar, int64_t size, int64_t count);

  alignas(64) uint8_t data[CHUNK * 4];
  alignas(64) static constexpr uint8_t undefined[CHUNK * 4] = {};
};

}  // namespace sim

#pragma GCC visibility pop
