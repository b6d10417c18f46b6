// Vector instructions that move elements between lanes, or number the lanes.
#include "numbers.h"

namespace sim {
namespace {

void moveElement(const Operand& dst, int64_t to, const Operand& src, int64_t from, int64_t size) {
  // Constant sizes keep these copies inline.
  auto copy = [size](uint8_t* out, const uint8_t* in) { size == 4 ? memcpy(out, in, 4) : memcpy(out, in, 2); };
  copy(dst.data + to, src.data + from);
  copy(dst.undefined + to, src.undefined + from);
}

}  // namespace

void spread(const Local& dst, const Local& src, int64_t repeats, const BrcbRepeatParams& strides) {
  issue("Brcb", PIPE_V);
  requireType(dst.type, MOVABLE);
  requireField("the number of repeats", repeats, 1, 255);
  requireField("dstRepStride", strides.dstRepStride, 0, 4095);
  Operand to(dst), from(src);
  int64_t size = sizeOf(dst.type), count = 8 * repeats;
  auto place = [&](int64_t i) { return (i / 8 * strides.dstRepStride + i % 8 * strides.dstBlkStride) * BLOCK; };
  requireDisjoint(to, place(count - 1) + BLOCK, from, count * size);
  from.read(0, count * size);
  timeVector(repeats, {to.address, REPEAT, strides.dstBlkStride, strides.dstRepStride * BLOCK});
  for (int64_t i = 0; i < count; i++) {
    to.write(place(i), BLOCK);
    for (int64_t at = 0; at < BLOCK; at += size) moveElement(to, place(i) + at, from, i * size, size);
  }
}

void gather(const Local& dst, const Local& src, const Local& offsets, int64_t base, int64_t count) {
  issue("Gather", PIPE_V);
  requireType(dst.type, MOVABLE);
  int64_t size = sizeOf(dst.type);
  requireField("the count", count, 1, 255 * REPEAT / size);
  Operand to(dst), from(src), table(offsets);
  requireDisjoint(to, count * size, table, count * 4);
  to.write(0, count * size);
  table.read(0, count * 4);
  timeVector(divideUp(count, 64));
  table.requireDefined(0, count * 4);
  const uint32_t* places = reinterpret_cast<const uint32_t*>(table.data);
  uint32_t lowest = UINT32_MAX, highest = 0, bits = base;
  for (int64_t i = 0; i < count; i++)
    lowest = std::min(lowest, places[i]), highest = std::max(highest, places[i]), bits |= places[i];
  if (bits % size) fail("alignment", "an offset is not a multiple of the element size");
  requireDisjoint(to, count * size, from, base + highest + size);
  from.read(base + lowest, int64_t(highest) - lowest + size);
  for (int64_t i = 0; i < count; i++) moveElement(to, i * size, from, base + places[i], size);
}

// Only the even and the odd lanes of one counted run are modelled.
uint64_t gatherPattern(const Local& dst, const Local& src, int pattern, bool counted, int64_t count,
                       const GatherMaskParams& strides) {
  issue("GatherMask", PIPE_V);
  requireType(dst.type, MOVABLE);
  requireField("the pattern", pattern, 1, 2);
  requireField("reduceMode", counted, 1, 1);
  requireField("the mask", count, 2, UINT32_MAX);
  requireField("repeatTimes", strides.repeatTimes, 1, 1);
  requireField("src0BlockStride", strides.src0BlockStride, 1, 1);
  Operand to(dst), from(src);
  int64_t size = sizeOf(dst.type), taken = (count + 2 - pattern) / 2;
  requireDisjoint(to, taken * size, from, count * size);
  to.write(0, taken * size);
  from.read(0, count * size);
  timeVector(divideUp(count * size, REPEAT));
  // Nothing is promised for the rest of the last block.
  memset(to.undefined, 0xFF, roundUp(taken * size, BLOCK));
  for (int64_t i = 0; i < taken; i++) moveElement(to, i * size, from, (2 * i + pattern - 1) * size, size);
  return taken;
}

// A repeat takes the same lane from each of 16 blocks, which fills one block of 16-bit elements, or two of 32-bit ones.
void transpose(const Local (&dst)[16], const Local (&src)[16], const TransDataTo5HDParams& strides) {
  issue("TransDataTo5HD", PIPE_V);
  requireType(dst[0].type, FLOATS | INTEGERS);
  requireField("repeatTimes", strides.repeatTimes, 1, 255);
  if (strides.repeatTimes == 1 && (strides.dstRepStride || strides.srcRepStride))
    fail("field", "a single repeat starts one stride in, so both strides must be 0");
  int64_t size = sizeOf(dst[0].type), perBlock = BLOCK / size;
  int64_t dstStep = strides.dstRepStride * BLOCK, srcStep = strides.srcRepStride * BLOCK;
  Operand to[16], from[16];
  for (int block = 0; block < 16; block++) to[block] = Operand(dst[block]), from[block] = Operand(src[block]);
  for (const Operand& target : to)
    for (const Operand& source : from)
      requireDisjoint(target, (strides.repeatTimes - 1) * dstStep + BLOCK, source,
                      (strides.repeatTimes - 1) * srcStep + BLOCK);
  Stream written, read;
  written.count = read.count = 16, written.step = dstStep, read.step = srcStep;
  for (int block = 0; block < 16; block++)
    written.blocks[block] = to[block].address, read.blocks[block] = from[block].address;
  timeVector(strides.repeatTimes, written, {read});
  for (int64_t repeat = 0; repeat < strides.repeatTimes; repeat++) {
    for (const Operand& target : to) target.write(repeat * dstStep, BLOCK);
    for (const Operand& source : from) source.read(repeat * srcStep, BLOCK);
    for (int64_t i = 0; i < 16 * perBlock; i++)
      moveElement(to[i / perBlock], repeat * dstStep + i % perBlock * size, from[i % 16],
                  repeat * srcStep + i / 16 * size, size);
  }
}

// The vendor's code fills the first block from the scalar unit, through a float, and does not first wait for the
// vector pipe. The rest follows by vector additions.
void sequence(const Local& dst, const void* first, int64_t count) {
  currentPipe();
  issue("CreateVecIndex", PIPE_S);
  requireType(dst.type, ARITHMETIC);
  requireField("the count", count, 1, 1 << 20);
  int64_t size = sizeOf(dst.type), perBlock = BLOCK / size;
  Operand to(dst);
  to.write(0, std::min(count, perBlock) * size);
  int event = takeEvent(HardEvent::S_V);
  raiseFlag(HardEvent::S_V, event);
  awaitFlag(HardEvent::S_V, event);
  returnEvent(HardEvent::S_V, event);
  issue("CreateVecIndex", PIPE_V);
  to.write(0, count * size);
  machine().counts.scalar_accesses += std::min(count, perBlock);
  machine().counts.vector_instructions += count * size / REPEAT;
  // It adds block by block up to one repeat, and from there repeat by repeat.
  for (int64_t done = BLOCK; done < count * size; done += done < REPEAT ? BLOCK : REPEAT) timeVector(1);

  float start;
  if (dst.type == Type::I32) start = *static_cast<const int32_t*>(first);
  else widen(dst.type, static_cast<const uint8_t*>(first), &start, 1);
  memset(to.undefined, 0, count * size);
  for (int64_t i = 0; i < count; i++) {
    if (setOf(dst.type) & FLOATS) {
      float value = start + i;
      narrow(dst.type, &value, to.data + i * size, 1);
    } else {
      int64_t value = int64_t(start + i % perBlock) + i / perBlock * perBlock;
      memcpy(to.data + i * size, &value, size);
    }
  }
}

}  // namespace sim
