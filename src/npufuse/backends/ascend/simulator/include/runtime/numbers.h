// Element types, and conversions between them.
#pragma once

#include <math.h>

#include "machine.h"

#pragma GCC visibility push(hidden)

namespace sim {

constexpr int64_t CHUNK = 512;  // Elements converted at a time, through arrays on the stack.

constexpr const char* TYPE_NAMES[] = {"uint8",  "int8",  "uint16", "int16",    "uint32", "int32",
                                      "uint64", "int64", "half",   "bfloat16", "float",  "double"};

constexpr int64_t sizeOf(Type type) {
  constexpr int64_t sizes[] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8};
  return sizes[int(type)];
}

using Types = unsigned;
template <class... T> constexpr Types setOf(T... members) { return (0u | ... | (1u << int(members))); }

constexpr Types FLOATS = setOf(Type::F16, Type::F32);
constexpr Types ARITHMETIC = FLOATS | setOf(Type::I16, Type::I32);
constexpr Types WORDS = setOf(Type::I16, Type::U16);
constexpr Types INTEGERS = WORDS | setOf(Type::I32, Type::U32);
constexpr Types MOVABLE = FLOATS | INTEGERS | setOf(Type::BF16);

void requireType(Type type, Types allowed);

template <class To, class From> To bitCast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// For types whose every value a float holds exactly.
void widen(Type type, const uint8_t* src, float* dst, int64_t count);
// To a floating type, rounding to nearest even.
void narrow(Type type, const float* src, uint8_t* dst, int64_t count);

// An element is wholly undefined if any bit of its sources is. `dst` may be one of them.
void mergeUndefined(int64_t size, uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t count);
// The same from one source of another width.
void convertUndefined(int64_t dstSize, uint8_t* dst, int64_t srcSize, const uint8_t* src, int64_t count);

inline float maximum(float a, float b) { return a > b || a != a ? a : b; }
inline float minimum(float a, float b) { return a < b || a != a ? a : b; }

}  // namespace sim

#pragma GCC visibility pop
