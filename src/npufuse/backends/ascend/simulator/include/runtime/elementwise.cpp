// Vector instructions that work lane by lane: arithmetic, logic, comparison and selection.
#include "lanes.h"

namespace sim {
namespace {

struct OpFacts {
  const char* name;
  Types types;
};

// In the order of `Op`.
constexpr OpFacts OP_FACTS[] = {
    {"Add", ARITHMETIC}, {"Sub", ARITHMETIC}, {"Mul", ARITHMETIC}, {"Div", FLOATS}, {"Max", ARITHMETIC},
    {"Min", ARITHMETIC}, {"And", WORDS}, {"Or", WORDS}, {"MulAddDst", FLOATS}, {"FusedMulAdd", FLOATS},
    {"Adds", ARITHMETIC}, {"Muls", ARITHMETIC}, {"Maxs", ARITHMETIC}, {"Mins", ARITHMETIC}, {"ShiftLeft", INTEGERS},
    {"ShiftRight", INTEGERS}, {"Axpy", FLOATS},
    {"Abs", FLOATS}, {"Exp", FLOATS}, {"Ln", FLOATS}, {"Sqrt", FLOATS}, {"Rsqrt", FLOATS}, {"Reciprocal", FLOATS},
    {"Relu", FLOATS | setOf(Type::I32)}, {"Not", WORDS}, {"Copy", MOVABLE}, {"Duplicate", MOVABLE},
};

constexpr unsigned BITWISE = setOf(Op::And, Op::Or, Op::Not, Op::Copy, Op::Duplicate);
constexpr unsigned READS_DESTINATION = setOf(Op::MulAddDst, Op::FusedMulAdd, Op::Axpy);
constexpr unsigned ACCUMULATES = setOf(Op::Add, Op::Sub, Op::Mul, Op::Max, Op::Min);

// The device looks reciprocals up in a table. This keeps 8 bits, so that no tolerance hides their use.
inline float approximate(float value) {
  bool ordinary = fabsf(value) >= 0x1p-125f && fabsf(value) < INFINITY;
  return ordinary ? bitCast<float>((bitCast<uint32_t>(value) - 1) & ~0x7FFFu) : value;
}

#define EACH(expression)                                 \
  for (int64_t i = 0; i < count; i++) dst[i] = expression; \
  return

void computeFloats(Op op, float* dst, const float* a, const float* b, int64_t count) {
  switch (op) {
    case Op::Add: case Op::Adds: EACH(a[i] + b[i]);
    case Op::Sub: EACH(a[i] - b[i]);
    case Op::Mul: case Op::Muls: EACH(a[i] * b[i]);
    case Op::Div: EACH(a[i] / b[i]);
    case Op::Max: case Op::Maxs: EACH(maximum(a[i], b[i]));
    case Op::Min: case Op::Mins: EACH(minimum(a[i], b[i]));
    // The vendor does not promise that these round only once.
    case Op::MulAddDst: case Op::Axpy: EACH(a[i] * b[i] + dst[i]);
    case Op::FusedMulAdd: EACH(a[i] * dst[i] + b[i]);
    case Op::Abs: EACH(fabsf(a[i]));
    case Op::Exp: EACH(expf(a[i]));
    case Op::Ln: EACH(logf(a[i]));
    case Op::Sqrt: EACH(sqrtf(a[i]));
    case Op::Rsqrt: EACH(approximate(1 / sqrtf(a[i])));
    case Op::Reciprocal: EACH(approximate(1 / a[i]));
    default: EACH(maximum(a[i], 0));
  }
}

template <class T> void computeIntegers(Op op, bool isSigned, T* dst, const T* a, const T* b, int64_t count) {
  using Unsigned = std::make_unsigned_t<T>;
  switch (op) {
    case Op::Add: case Op::Adds: EACH(uint32_t(a[i]) + uint32_t(b[i]));
    case Op::Sub: EACH(uint32_t(a[i]) - uint32_t(b[i]));
    case Op::Mul: case Op::Muls: EACH(uint32_t(a[i]) * uint32_t(b[i]));
    case Op::Max: case Op::Maxs: EACH(std::max(a[i], b[i]));
    case Op::Min: case Op::Mins: EACH(std::min(a[i], b[i]));
    case Op::ShiftLeft: EACH(uint64_t(a[i]) << b[i]);
    case Op::ShiftRight: EACH((isSigned ? int64_t(a[i]) : int64_t(Unsigned(a[i]))) >> b[i]);
    default: EACH(std::max(a[i], T(0)));
  }
}

#undef EACH

// The operands of one run. A missing source repeats the other one.
struct Sources {
  const uint8_t *a, *b, *undefinedA, *undefinedB;

  Sources(const Walk& walk, const Run& run, const Spread* scalar) {
    int second = walk.sizes[2] ? 2 : 1;
    b = scalar ? scalar->data : walk.data(run, second);
    undefinedB = scalar ? Spread::undefined : walk.undefined(run, second);
    a = walk.sizes[1] ? walk.data(run, 1) : b;
    undefinedA = walk.sizes[1] ? walk.undefined(run, 1) : undefinedB;
  }
};

// Definedness goes bit by bit here, because these instructions combine comparison masks.
void computeBits(Op op, uint8_t* dst, uint8_t* undefined, Sources in, int64_t bytes) {
  if (op == Op::And || op == Op::Or) {
    uint8_t flip = op == Op::Or ? 0xFF : 0;
    for (int64_t i = 0; i < bytes; i++) {
      uint8_t a = in.a[i] ^ flip, b = in.b[i] ^ flip, unknownA = in.undefinedA[i], unknownB = in.undefinedB[i];
      undefined[i] = (unknownA | unknownB) & (unknownA | a) & (unknownB | b);
      dst[i] = (a & b) ^ flip;
    }
    return;
  }
  memmove(undefined, in.undefinedA, bytes);
  uint8_t flip = op == Op::Not ? 0xFF : 0;
  for (int64_t i = 0; i < bytes; i++) dst[i] = in.a[i] ^ flip;
}

void computeNumbers(Op op, Type type, uint8_t* dst, const Sources& in, int64_t count) {
  bool isSigned = type == Type::I16 || type == Type::I32;
  if (type == Type::F32) {
    computeFloats(op, (float*)dst, (const float*)in.a, (const float*)in.b, count);
  } else if (type == Type::F16) {
    float result[CHUNK], a[CHUNK], b[CHUNK];
    if (READS_DESTINATION & setOf(op)) widen(type, dst, result, count);
    widen(type, in.a, a, count);
    widen(type, in.b, b, count);
    computeFloats(op, result, a, b, count);
    narrow(type, result, dst, count);
  } else if (sizeOf(type) == 4) {
    computeIntegers(op, isSigned, (int32_t*)dst, (const int32_t*)in.a, (const int32_t*)in.b, count);
  } else {
    computeIntegers(op, isSigned, (int16_t*)dst, (const int16_t*)in.a, (const int16_t*)in.b, count);
  }
}

// Writes one byte for each lane.
void compareRun(CMPMODE mode, Type type, const Sources& in, uint8_t* truth, int64_t count) {
  if (type == Type::I32) {
    for (int64_t i = 0; i < count; i++) truth[i] = ((const int32_t*)in.a)[i] == ((const int32_t*)in.b)[i];
    return;
  }
  float a[CHUNK], b[CHUNK];
  widen(type, in.a, a, count);
  widen(type, in.b, b, count);
  // NE means less or greater, so against IEEE it is false for NaN.
  uint8_t less = !!(setOf(mode) & setOf(CMPMODE::LT, CMPMODE::LE, CMPMODE::NE));
  uint8_t greater = !!(setOf(mode) & setOf(CMPMODE::GT, CMPMODE::GE, CMPMODE::NE));
  uint8_t equal = !!(setOf(mode) & setOf(CMPMODE::EQ, CMPMODE::LE, CMPMODE::GE));
  for (int64_t i = 0; i < count; i++)
    truth[i] = ((a[i] < b[i]) & less) | ((a[i] > b[i]) & greater) | ((a[i] == b[i]) & equal);
}

// Takes the low bit of each byte.
void packBits(const uint8_t* lanes, uint8_t* bits, int64_t count) {
  for (int64_t i = 0; i < count / 8; i++)
    bits[i] = (reinterpret_cast<const uint64_t*>(lanes)[i] & 0x0101010101010101) * 0x0102040810204080 >> 56;
}

template <class T>
void selectRun(T* dst, T* undefined, const Sources& in, const Operand& choice, int64_t first, int64_t count) {
  auto *a = (const T*)in.a, *b = (const T*)in.b, *undefinedA = (const T*)in.undefinedA;
  auto* undefinedB = (const T*)in.undefinedB;
  for (int64_t done = 0; done < count;) {
    int64_t bit = first + done;
    uint32_t length = std::min(32 - bit % 32, count - done);
    uint32_t picks = ((const uint32_t*)choice.data)[bit / 32] >> bit % 32;
    uint32_t unknown = ((const uint32_t*)choice.undefined)[bit / 32] >> bit % 32;
    T *out = dst + done, *undefinedOut = undefined + done;
#pragma GCC ivdep
    for (uint32_t i = 0; i < length; i++) {
      T pick = -(picks >> i & 1);
      out[i] = (a[i] & pick) | (b[i] & ~pick);
      undefinedOut[i] = (undefinedA[i] & pick) | (undefinedB[i] & ~pick) | -(unknown >> i & 1);
    }
    a += length, b += length, undefinedA += length, undefinedB += length, done += length;
  }
}

int64_t longestRun(const Walk& walk) { return walk.lanes.counted ? walk.runs[0].count : walk.perRepeat; }

}  // namespace

void elementwise(Op op, const Local& dst, const Local* src0, const Local* src1, const void* scalar,
                 const Lanes& lanes) {
  issue(OP_FACTS[int(op)].name, PIPE_V);
  requireType(dst.type, OP_FACTS[int(op)].types);
  int64_t size = sizeOf(dst.type);
  if (op == Op::ShiftLeft || op == Op::ShiftRight)
    requireField("the shift", size == 4 ? *(const int32_t*)scalar : *(const int16_t*)scalar, 0, 8 * size);
  if (op == Op::Duplicate && !lanes.counted) requireField("the repeat stride", lanes.repeatStride[0], 0, 255);
  if (op == Op::Copy)
    requireField("a repeat stride", std::max(lanes.repeatStride[0], lanes.repeatStride[1]), 0, 4095);
  Walk walk(lanes, &dst, src0, src1);
  walk.requireNoOverlap(ACCUMULATES & setOf(op) && dst.type != Type::I16);
  walk.time(READS_DESTINATION & setOf(op));
  walk.declareAccesses();
  Spread spread(scalar, size, longestRun(walk));
  for (const Run& run : walk.runs) {
    Sources in(walk, run, scalar ? &spread : nullptr);
    uint8_t *out = walk.data(run, 0), *undefined = walk.undefined(run, 0);
    if (BITWISE & setOf(op)) {
      computeBits(op, out, undefined, in, run.count * size);
      continue;
    }
    computeNumbers(op, dst.type, out, in, run.count);
    if (READS_DESTINATION & setOf(op)) {
      mergeUndefined(size, undefined, undefined, in.undefinedA, run.count);
      in.undefinedA = undefined;
    }
    mergeUndefined(size, undefined, in.undefinedA, in.undefinedB, run.count);
  }
}

void compare(const Local& dst, const Local& src0, const Local* src1, const void* scalar, CMPMODE mode,
             const Lanes& lanes) {
  issue(src1 ? "Compare" : "CompareScalar", PIPE_V);
  requireType(dst.type, setOf(Type::U8, Type::I8));
  requireType(src0.type, FLOATS | setOf(Type::I32));
  if (src0.type == Type::I32 && mode != CMPMODE::EQ) fail("compare-mode", "int32 is tested for EQ, whatever the mode");
  Walk walk(lanes, nullptr, &src0, src1);
  int64_t size = sizeOf(src0.type), count = 0;
  for (const Run& run : walk.runs) count += run.count;
  if (lanes.counted ? count % walk.perRepeat : count != lanes.repeats * walk.perRepeat)
    fail("compare-count", "it compares whole repeats of 256 bytes, which %ld elements are not", count);
  Operand bits(dst);
  for (int k = 1; k < (src1 ? 3 : 2); k++) requireDisjoint(bits, count / 8, walk.operands[k], walk.extent(k));
  walk.time();
  bits.write(0, count / 8);
  walk.declareAccesses();
  Spread spread(scalar, size, longestRun(walk));
  for (const Run& run : walk.runs) {
    Sources in(walk, run, scalar ? &spread : nullptr);
    alignas(8) uint8_t perLane[CHUNK], undefined[CHUNK * 4];
    compareRun(mode, src0.type, in, perLane, run.count);
    packBits(perLane, bits.data + run.lane / 8, run.count);
    mergeUndefined(size, undefined, in.undefinedA, in.undefinedB, run.count);
    convertUndefined(1, perLane, size, undefined, run.count);
    packBits(perLane, bits.undefined + run.lane / 8, run.count);
  }
}

void select(const Local& dst, const Local& choice, const Local& src0, const Local* src1, const void* scalar,
            SELMODE mode, const Lanes& lanes) {
  issue("Select", PIPE_V);
  requireType(dst.type, FLOATS);
  requireType(choice.type, setOf(Type::U8, Type::U16, Type::U32, Type::U64));
  if (mode != (src1 ? SELMODE::VSEL_TENSOR_TENSOR_MODE : SELMODE::VSEL_TENSOR_SCALAR_MODE))
    fail("select-mode", "the mode does not fit the operands, or reuses one repeat's bits for all");
  Walk walk(lanes, &dst, &src0, src1);
  Operand bits(choice);
  int64_t bitBytes = divideUp(walk.runs.back().lane + walk.runs.back().count, 8);
  walk.requireNoOverlap();
  requireDisjoint(walk.operands[0], walk.extent(0), bits, bitBytes);
  walk.declareAccesses();
  bits.read(0, bitBytes);
  walk.time();
  Spread spread(scalar, sizeOf(dst.type), longestRun(walk));
  for (const Run& run : walk.runs) {
    Sources in(walk, run, scalar ? &spread : nullptr);
    uint8_t *out = walk.data(run, 0), *undefined = walk.undefined(run, 0);
    if (dst.type == Type::F32) selectRun((uint32_t*)out, (uint32_t*)undefined, in, bits, run.lane, run.count);
    else selectRun((uint16_t*)out, (uint16_t*)undefined, in, bits, run.lane, run.count);
  }
}

}  // namespace sim
