// Cast: which conversions exist, and how each one rounds.
#include <limits>

#include "lanes.h"

namespace sim {
namespace {

constexpr const char* MODE_NAMES[] = {"NONE", "RINT", "FLOOR", "CEIL", "ROUND", "TRUNC", "ODD"};

constexpr unsigned NONE = setOf(RoundMode::CAST_NONE);
constexpr unsigned ROUNDING = setOf(RoundMode::CAST_RINT, RoundMode::CAST_FLOOR, RoundMode::CAST_CEIL,
                                    RoundMode::CAST_ROUND, RoundMode::CAST_TRUNC);

constexpr struct {
  Type from;
  Types to;
  unsigned modes;
} CONVERSIONS[] = {
    {Type::F32, setOf(Type::F16), ROUNDING | NONE | setOf(RoundMode::CAST_ODD)},
    {Type::F32, setOf(Type::BF16, Type::F32, Type::I16, Type::I32, Type::I64), ROUNDING},
    {Type::F16, setOf(Type::F32), NONE},
    {Type::F16, setOf(Type::I8, Type::U8), ROUNDING | NONE},
    {Type::F16, setOf(Type::I16, Type::I32), ROUNDING},
    {Type::BF16, setOf(Type::F32), NONE},
    {Type::BF16, setOf(Type::I32), ROUNDING},
    {Type::I8, setOf(Type::F16), NONE},
    {Type::U8, setOf(Type::F16), NONE},
    {Type::I16, setOf(Type::F16), ROUNDING | NONE},
    {Type::I16, setOf(Type::F32), NONE},
    {Type::I32, setOf(Type::F32), ROUNDING | NONE},
    {Type::I32, setOf(Type::I16, Type::I64), NONE},
    {Type::I64, setOf(Type::F32), ROUNDING},
    {Type::I64, setOf(Type::I32), NONE},
};

void requireConversion(Type to, Type from, RoundMode mode) {
  const char *source = TYPE_NAMES[int(from)], *target = TYPE_NAMES[int(to)];
  for (const auto& conversion : CONVERSIONS) {
    if (conversion.from != from || !(conversion.to & setOf(to))) continue;
    if (conversion.modes & setOf(mode)) return;
    fail("cast-mode", "%s to %s has no CAST_%s", source, target, MODE_NAMES[int(mode)]);
  }
  fail("dtype", "there is no conversion from %s to %s", source, target);
}

bool isNearest(RoundMode mode) { return mode == RoundMode::CAST_NONE || mode == RoundMode::CAST_RINT; }

// Moves an element that was rounded to nearest even to where another mode puts it.
void redirect(Type type, uint8_t* element, long double exact, RoundMode mode) {
  auto valueOf = [type](uint32_t bits) {
    float value;
    widen(type, reinterpret_cast<uint8_t*>(&bits), &value, 1);
    return fabsl(value);
  };
  uint32_t bits = 0;
  memcpy(&bits, element, sizeOf(type));
  long double magnitude = fabsl(exact);
  if (exact != exact || valueOf(bits) == magnitude) return;
  uint32_t inner = bits - (valueOf(bits) > magnitude), outer = inner + 1;
  switch (mode) {
    case RoundMode::CAST_FLOOR: bits = exact < 0 ? outer : inner; break;
    case RoundMode::CAST_CEIL: bits = exact < 0 ? inner : outer; break;
    case RoundMode::CAST_TRUNC: bits = inner; break;
    case RoundMode::CAST_ODD: bits = inner | 1; break;
    default: bits = magnitude - valueOf(inner) == valueOf(outer) - magnitude ? outer : bits;
  }
  memcpy(element, &bits, sizeOf(type));
}

void roundToIntegers(float* values, RoundMode mode, int64_t count) {
  float* end = values + count;
  switch (mode) {
    case RoundMode::CAST_FLOOR: for (; values < end; values++) *values = floorf(*values); break;
    case RoundMode::CAST_CEIL: for (; values < end; values++) *values = ceilf(*values); break;
    case RoundMode::CAST_ROUND: for (; values < end; values++) *values = roundf(*values); break;
    case RoundMode::CAST_TRUNC: for (; values < end; values++) *values = truncf(*values); break;
    default: for (; values < end; values++) *values = nearbyintf(*values);
  }
}

// Out of range saturates, and NaN becomes zero.
template <class To, class From> void saturateAs(const From* values, uint8_t* dst, int64_t count) {
  constexpr To low = std::numeric_limits<To>::min(), high = std::numeric_limits<To>::max();
  for (int64_t i = 0; i < count; i++) {
    From value = values[i];
    reinterpret_cast<To*>(dst)[i] =
        value != value ? 0 : value <= From(low) ? low : value >= From(high) ? high : To(value);
  }
}

template <class From> void saturate(Type type, const From* values, uint8_t* dst, int64_t count) {
  switch (type) {
    case Type::U8: return saturateAs<uint8_t>(values, dst, count);
    case Type::I8: return saturateAs<int8_t>(values, dst, count);
    case Type::I16: return saturateAs<int16_t>(values, dst, count);
    case Type::I32: return saturateAs<int32_t>(values, dst, count);
    default: return saturateAs<int64_t>(values, dst, count);
  }
}

void castIntegers(Type to, uint8_t* dst, Type from, const uint8_t* src, RoundMode mode, int64_t count) {
  int64_t values[CHUNK];
  if (from == Type::I32) std::copy_n(reinterpret_cast<const int32_t*>(src), count, values);
  else memcpy(values, src, count * 8);
  if (to != Type::F32) return saturate(to, values, dst, count);
  std::copy_n(values, count, reinterpret_cast<float*>(dst));
  if (!isNearest(mode))
    for (int64_t i = 0; i < count; i++) redirect(to, dst + 4 * i, values[i], mode);
}

void castFloats(Type to, uint8_t* dst, Type from, const uint8_t* src, RoundMode mode, int64_t count) {
  float values[CHUNK];
  widen(from, src, values, count);
  bool toFloating = setOf(to) & setOf(Type::F16, Type::BF16, Type::F32);
  if (!toFloating || to == from) roundToIntegers(values, mode, count);
  if (!toFloating) return saturate(to, values, dst, count);
  narrow(to, values, dst, count);
  if (!isNearest(mode) && to != Type::F32)
    for (int64_t i = 0; i < count; i++) redirect(to, dst + 2 * i, values[i], mode);
}

}  // namespace

void cast(const Local& dst, const Local& src, RoundMode mode, const Lanes& lanes) {
  issue("Cast", PIPE_V);
  requireConversion(dst.type, src.type, mode);
  Walk walk(lanes, &dst, &src, nullptr);
  walk.requireNoOverlap();
  walk.declareAccesses();
  walk.time();
  auto convert = src.type == Type::I32 || src.type == Type::I64 ? castIntegers : castFloats;
  for (const Run& run : walk.runs) {
    convert(dst.type, walk.data(run, 0), src.type, walk.data(run, 1), mode, run.count);
    convertUndefined(walk.sizes[0], walk.undefined(run, 0), walk.sizes[1], walk.undefined(run, 1), run.count);
  }
}

}  // namespace sim
