// The vendor's library functions, with the limits of their formulas.
#include "lanes.h"

namespace sim {
namespace {

struct FunctionFacts {
  const char* name;
  int64_t floatRepeats, halfRepeats, instructions;  // The least scratch it works in, and about what it expands to.
};

// In the order of `Function`.
constexpr FunctionFacts FUNCTION_FACTS[] = {
    {"Tanh", 1, 4, 7}, {"Erf", 3, 8, 25}, {"Sin", 3, 8, 30},
    {"Cos", 3, 8, 30}, {"Floor", 0, 2, 1}, {"Power", 8, 15, 40},
};

constexpr float TANH_CLAMP = 8.8f, ERF_CLAMP = 3.92f, ANGLE_LIMIT = 65504;

float clamp(float value, float limit) { return maximum(minimum(value, limit), -limit); }

float evaluate(Function function, float a, float b) {
  switch (function) {
    case Function::Tanh: {
      float grown = expf(2 * clamp(a, TANH_CLAMP));  // The subtraction below loses all accuracy near zero.
      return (grown - 1) / (grown + 1);
    }
    case Function::Erf: return erff(clamp(a, ERF_CLAMP));
    case Function::Sin: return sinf(a);
    case Function::Cos: return cosf(a);
    case Function::Floor: return floorf(a);
    default: {
      float exact = powf(a, b), viaLogarithm = expf(b * logf(fabsf(a)));
      return isfinite(exact) && isfinite(viaLogarithm) ? copysignf(viaLogarithm, exact) : exact;
    }
  }
}

uint32_t integerPower(uint32_t base, uint32_t exponent) {
  uint32_t result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

// Outside a function's domain the result is undefined, so a kernel may compute it but must select another.
void evaluateRun(Function function, Type type, uint8_t* dst, uint8_t* undefined, const uint8_t* src0,
                 const uint8_t* src1, int64_t count) {
  int64_t size = sizeOf(type);
  if (type == Type::I32) {
    for (int64_t i = 0; i < count; i++) {
      int32_t exponent = ((const int32_t*)src1)[i];
      ((uint32_t*)dst)[i] = integerPower(((const uint32_t*)src0)[i], exponent);
      if (exponent < 0) memset(undefined + i * size, 0xFF, size);
    }
    return;
  }
  float a[CHUNK], b[CHUNK];
  widen(type, src0, a, count);
  widen(type, src1, b, count);
  bool periodic = function == Function::Sin || function == Function::Cos;
  for (int64_t i = 0; i < count; i++) {
    if (periodic && isfinite(a[i]) && fabsf(a[i]) > ANGLE_LIMIT) memset(undefined + i * size, 0xFF, size);
    a[i] = evaluate(function, a[i], b[i]);
  }
  narrow(type, a, dst, count);
}

}  // namespace

void library(Function function, const Local& dst, const Local* src0, const Local* src1, const void* scalar,
             const Local& scratch, int64_t count) {
  const FunctionFacts& facts = FUNCTION_FACTS[int(function)];
  issue(facts.name, PIPE_V);
  machine().counts.vector_instructions += facts.instructions - 1;
  requireType(dst.type, function == Function::Power ? FLOATS | setOf(Type::I32) : FLOATS);
  Lanes lanes(count);
  Walk walk(lanes, &dst, src0, src1);
  Operand work(scratch);
  int64_t size = sizeOf(dst.type), needed = REPEAT * (dst.type == Type::F16 ? facts.halfRepeats : facts.floatRepeats);
  if (work.room < needed) fail("scratch", "it needs %ld bytes of scratch, and has %ld", needed, work.room);
  for (int k = 0; k < 3; k++) {
    if (!walk.sizes[k]) continue;
    requireDisjoint(work, work.room, walk.operands[k], count * size);
    if (k) requireDisjoint(walk.operands[0], count * size, walk.operands[k], count * size);
  }
  work.write(0, work.room);
  memset(work.undefined, 0xFF, work.room);
  walk.declareAccesses();
  for (int64_t each = 0; each < facts.instructions; each++) walk.time();
  Spread spread(scalar, size, walk.runs[0].count);
  for (const Run& run : walk.runs) {
    const uint8_t *a = src0 ? walk.data(run, 1) : spread.data, *b = src1 ? walk.data(run, 2) : scalar ? spread.data : a;
    uint8_t* undefined = walk.undefined(run, 0);
    mergeUndefined(size, undefined, walk.undefined(run, src0 ? 1 : 2), walk.undefined(run, src1 ? 2 : 1), run.count);
    evaluateRun(function, dst.type, walk.data(run, 0), undefined, a, b, run.count);
  }
}

}  // namespace sim
