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
