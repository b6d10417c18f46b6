// Reductions over each block, over each repeat, and over a whole tensor.
#include "lanes.h"

namespace sim {
namespace {

constexpr int64_t MAX_LANES = 128;

float identity(Fold fold) { return fold == Fold::Sum ? -0.0f : fold == Fold::Max ? -INFINITY : INFINITY; }

float combine(Fold fold, float a, float b) {
  return fold == Fold::Sum ? a + b : fold == Fold::Max ? maximum(a, b) : minimum(a, b);
}

// Neighbours pair up level by level, as on the device. `count` is a power of two.
float foldTree(Fold fold, Type type, const float* lanes, int64_t count) {
  float level[MAX_LANES / 2];
  for (; count > 1; lanes = level) {
    count /= 2;
    float next[MAX_LANES / 2];
    if (fold == Fold::Sum) for (int64_t i = 0; i < count; i++) next[i] = lanes[2 * i] + lanes[2 * i + 1];
    else for (int64_t i = 0; i < count; i++) next[i] = combine(fold, lanes[2 * i], lanes[2 * i + 1]);
    alignas(4) uint8_t rounded[MAX_LANES * 2];
    narrow(type, next, rounded, count);
    widen(type, rounded, level, count);
  }
  return level[0];
}

// The source of a reduction as floats, a whole number of repeats long, with the identity in each masked lane.
struct Folded {
  Folded(Fold fold, const Local& src, const Lanes& lanes) : walk(lanes, nullptr, &src, nullptr) {
    requireType(src.type, FLOATS);
    repeats = divideUp(walk.runs.back().lane + walk.runs.back().count, walk.perRepeat);
    values.assign(repeats * walk.perRepeat, identity(fold));
  }

  // Comes after the instruction has declared its writes, and before it makes them.
  void read(Type type, const Stream& results = {}) {
    walk.declareAccesses();
    timeVector(repeats, results, {walk.stream(1)});
    for (const Run& run : walk.runs) {
      walk.operands[1].requireDefined(run.offset[1], run.count * walk.sizes[1]);
      widen(type, walk.data(run, 1), &values[run.lane], run.count);
    }
  }

  // Results may replace the start of the source, as long as none lands on a repeat that is still to be read.
  void requireNoOverlap(const Operand& dst, int64_t step, int64_t bytes) const {
    bool trails = dst.address == walk.operands[1].address &&
                  (repeats == 1 || std::max(step, bytes) <= walk.lanes.repeatStride[1] * BLOCK);
    if (!trails) requireDisjoint(dst, (repeats - 1) * step + bytes, walk.operands[1], walk.extent(1));
  }

  // The first lane of those from `begin` that holds `value`.
  uint32_t find(float value, int64_t begin) const {
    for (const Run& run : walk.runs)
      for (int64_t lane = std::max(begin, run.lane); lane < run.lane + run.count; lane++)
        if (values[lane] == value || values[lane] != values[lane]) return lane - begin;
    return 0;
  }

  Walk walk;
  std::vector<float> values;
  int64_t repeats;
};

void put(const Operand& dst, int64_t offset, Type type, float value) {
  narrow(type, &value, dst.data + offset, 1);
  memset(dst.undefined + offset, 0, sizeOf(type));
}

void putIndex(const Operand& dst, int64_t offset, Type type, uint32_t index) {
  memcpy(dst.data + offset, &index, sizeOf(type));
  memset(dst.undefined + offset, 0, sizeOf(type));
}

}  // namespace

void reduceRepeats(Fold fold, const Local& dst, const Local& src, const Lanes& lanes, ReduceOrder order) {
  constexpr const char* names[] = {"WholeReduceSum", "WholeReduceMax", "WholeReduceMin"};
  issue(names[int(fold)], PIPE_V);
  Folded in(fold, src, lanes);
  requireField("dstRepStride", lanes.repeatStride[0], 0, 65535);
  bool withIndex = order == ReduceOrder::ORDER_VALUE_INDEX;
  int64_t size = sizeOf(dst.type), bytes = withIndex ? 2 * size : size, step = lanes.repeatStride[0] * bytes;
  Operand to(dst, UB, bytes);
  in.requireNoOverlap(to, step, bytes);
  for (int64_t repeat = 0; repeat < in.repeats; repeat++) to.write(repeat * step, bytes);
  in.read(src.type);
  for (int64_t repeat = 0; repeat < in.repeats; repeat++) {
    int64_t first = repeat * in.walk.perRepeat;
    float value = foldTree(fold, src.type, &in.values[first], in.walk.perRepeat);
    put(to, repeat * step, dst.type, value);
    if (withIndex) putIndex(to, repeat * step + size, dst.type, in.find(value, first));
  }
}

void reduceBlocks(Fold fold, const Local& dst, const Local& src, const Lanes& lanes) {
  constexpr const char* names[] = {"BlockReduceSum", "BlockReduceMax", "BlockReduceMin"};
  issue(names[int(fold)], PIPE_V);
  Folded in(fold, src, lanes);
  requireField("dstRepStride", lanes.repeatStride[0], 0, 65535);
  int64_t size = sizeOf(dst.type), bytes = 8 * size, step = lanes.repeatStride[0] * bytes, perBlock = BLOCK / size;
  Operand to(dst, UB, bytes);
  in.requireNoOverlap(to, step, bytes);
  for (int64_t repeat = 0; repeat < in.repeats; repeat++) to.write(repeat * step, bytes);
  in.read(src.type, {to.address, bytes, 1, step});
  // Nothing is promised for a block with no lane in the mask.
  for (int64_t repeat = 0; repeat < in.repeats; repeat++) memset(to.undefined + repeat * step, 0xFF, bytes);
  for (const Run& run : in.walk.runs)
    for (int64_t block = run.lane / perBlock; block * perBlock < run.lane + run.count; block++)
      put(to, block / 8 * step + block % 8 * size, dst.type,
          foldTree(fold, src.type, &in.values[block * perBlock], perBlock));
}

void reduceAll(Fold fold, const Local& dst, const Local& src, const Local& scratch, int64_t count, bool withIndex) {
  constexpr const char* names[] = {"ReduceSum", "ReduceMax", "ReduceMin"};
  const char* name = names[int(fold)];
  currentPipe();  // The vendor's code takes its events from the TPipe.
  issue(name, PIPE_V);
  Lanes lanes(count);
  Folded in(fold, src, lanes);
  int64_t size = sizeOf(dst.type), result = fold == Fold::Sum ? size : 2 * size;
  int64_t scratchBytes = roundUp(in.repeats * result, BLOCK);
  Operand to(dst, UB, result), work(scratch);
  if (work.room < scratchBytes) fail("scratch", "it needs %ld bytes of scratch, and has %ld", scratchBytes, work.room);
  in.requireNoOverlap(work, result, result);
  work.write(0, scratchBytes);
  to.write(0, withIndex ? result : size);
  in.read(src.type);
  memset(work.undefined, 0xFF, scratchBytes);
  float value = identity(fold);
  for (int64_t first = 0; first < count; first += in.walk.perRepeat)
    value = combine(fold, value, foldTree(fold, src.type, &in.values[first], in.walk.perRepeat));
  put(to, 0, dst.type, value);
  if (withIndex) putIndex(to, size, dst.type, in.find(value, 0));
}

}  // namespace sim
