#include "numbers.h"

namespace sim {
namespace {

inline float fromHalf(uint16_t bits) {
  uint32_t magnitude = bits & 0x7FFF;
  uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  uint32_t subnormal = bitCast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  return bitCast<float>((magnitude < 0x400 ? subnormal : normal) | uint32_t(bits & 0x8000) << 16);
}

inline uint16_t toHalf(float value) {
  uint32_t bits = bitCast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
  uint32_t normal = std::min((magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00u);
  // Floats from 0.5 to 1 are spaced like subnormal halves, so this addition does the rounding.
  uint32_t subnormal = bitCast<uint32_t>(bitCast<float>(magnitude) + 0.5f) - bitCast<uint32_t>(0.5f);
  return (magnitude > 0x7F800000 ? 0x7FFF : magnitude < 113u << 23 ? subnormal : normal) | (bits >> 16 & 0x8000);
}

inline float fromBfloat(uint16_t bits) { return bitCast<float>(uint32_t(bits) << 16); }

inline uint16_t toBfloat(float value) {
  uint32_t bits = bitCast<uint32_t>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class From, class To, class Convert>
void convertAll(const void* src, To* dst, int64_t count, Convert convert) {
  for (int64_t i = 0; i < count; i++) dst[i] = convert(static_cast<const From*>(src)[i]);
}

template <class T> void mergeAs(uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    reinterpret_cast<T*>(dst)[i] = reinterpret_cast<const T*>(a)[i] | reinterpret_cast<const T*>(b)[i] ? T(-1) : T(0);
}

}  // namespace

void requireType(Type type, Types allowed) {
  if (!(allowed & setOf(type))) fail("dtype", "it does not take %s", TYPE_NAMES[int(type)]);
}

void widen(Type type, const uint8_t* src, float* dst, int64_t count) {
  auto same = [](auto value) { return value; };
  switch (type) {
    case Type::F16: return convertAll<uint16_t>(src, dst, count, [](uint16_t bits) { return fromHalf(bits); });
    case Type::BF16: return convertAll<uint16_t>(src, dst, count, [](uint16_t bits) { return fromBfloat(bits); });
    case Type::U8: return convertAll<uint8_t>(src, dst, count, same);
    case Type::I8: return convertAll<int8_t>(src, dst, count, same);
    case Type::I16: return convertAll<int16_t>(src, dst, count, same);
    default: memcpy(dst, src, count * sizeof(float));
  }
}

void narrow(Type type, const float* src, uint8_t* dst, int64_t count) {
  auto* words = reinterpret_cast<uint16_t*>(dst);
  if (type == Type::F16) return convertAll<float>(src, words, count, [](float value) { return toHalf(value); });
  if (type == Type::BF16) return convertAll<float>(src, words, count, [](float value) { return toBfloat(value); });
  memcpy(dst, src, count * sizeof(float));
}

void mergeUndefined(int64_t size, uint8_t* dst, const uint8_t* a, const uint8_t* b, int64_t count) {
  size == 4 ? mergeAs<uint32_t>(dst, a, b, count) : mergeAs<uint16_t>(dst, a, b, count);
}

void convertUndefined(int64_t dstSize, uint8_t* dst, int64_t srcSize, const uint8_t* src, int64_t count) {
  if (!anySet(src, count * srcSize)) return void(memset(dst, 0, count * dstSize));
  for (int64_t i = 0; i < count; i++) memset(dst + i * dstSize, anySet(src + i * srcSize, srcSize) ? 0xFF : 0, dstSize);
}

}  // namespace sim

half::half(float value) : bits(sim::toHalf(value)) {}
half::operator float() const { return sim::fromHalf(bits); }
bfloat16_t::bfloat16_t(float value) : bits(sim::toBfloat(value)) {}
bfloat16_t::operator float() const { return sim::fromBfloat(bits); }
