#include "lanes.h"

namespace sim {

Mask::Mask(uint64_t lanes) : length(lanes) {}
Mask::Mask(const uint64_t* words) : bits(words) {}

Lanes::Lanes(int64_t count) : counted(true), count(count) {}
Lanes::Lanes(Mask mask, int64_t repeats, int64_t dstBlk, int64_t srcBlk, int64_t dstRep, int64_t srcRep)
    : mask(mask), repeats(repeats), blockStride{dstBlk, srcBlk, 1}, repeatStride{dstRep, srcRep, 8} {}
Lanes::Lanes(Mask mask, int64_t repeats, const UnaryRepeatParams& strides)
    : Lanes(mask, repeats, strides.dstBlkStride, strides.srcBlkStride, strides.dstRepStride, strides.srcRepStride) {}
Lanes::Lanes(Mask mask, int64_t repeats, const BinaryRepeatParams& strides)
    : mask(mask), repeats(repeats), blockStride{strides.dstBlkStride, strides.src0BlkStride, strides.src1BlkStride},
      repeatStride{strides.dstRepStride, strides.src0RepStride, strides.src1RepStride} {}

namespace {

void addCountedRuns(Walk& walk) {
  int64_t count = walk.lanes.count;
  requireField("the count", count, 1, 1 << 20);
  walk.runs.reserve(divideUp(count, CHUNK));
  for (int64_t lane = 0; lane < count; lane += CHUNK)
    walk.runs.push_back(
        {lane, std::min(CHUNK, count - lane), {lane * walk.sizes[0], lane * walk.sizes[1], lane * walk.sizes[2]}});
}

void addRepeatedRuns(Walk& walk) {
  const Lanes& lanes = walk.lanes;
  const Mask& mask = lanes.mask;
  requireField("the number of repeats", lanes.repeats, 1, 255);
  if (!mask.bits) requireField("the mask", mask.length, 1, walk.perRepeat);
  else if (!(mask.bits[0] | mask.bits[1]) || (walk.perRepeat < 128 && mask.bits[1]) ||
           (walk.perRepeat < 64 && mask.bits[0] >> walk.perRepeat))
    fail("field", "the mask is empty, or has bits beyond the %ld lanes of a repeat", walk.perRepeat);
  auto enabled = [&](int64_t lane) {
    return mask.bits ? mask.bits[lane / 64] >> lane % 64 & 1 : lane < int64_t(mask.length);
  };

  int64_t longest = walk.perRepeat;
  for (int k = 0; k < 3; k++) {
    if (!walk.sizes[k]) continue;
    requireField("a block stride", lanes.blockStride[k], 0, 65535);
    requireField("a repeat stride", lanes.repeatStride[k], 0, 65535);
    if (lanes.blockStride[k] != 1) longest = std::min(longest, BLOCK / walk.sizes[k]);
  }
  for (int64_t lane = 0; lane < walk.perRepeat; lane++) {
    if (!enabled(lane)) continue;
    if (lane % longest && enabled(lane - 1)) {
      walk.runs.back().count++;
      continue;
    }
    Run run{lane, 1, {}};
    for (int k = 0; k < 3; k++)
      run.offset[k] = lane * walk.sizes[k] / BLOCK * lanes.blockStride[k] * BLOCK + lane * walk.sizes[k] % BLOCK;
    walk.runs.push_back(run);
  }
  size_t each = walk.runs.size();
  walk.runs.reserve(each * lanes.repeats);
  for (size_t i = 0; i < each * (lanes.repeats - 1); i++) {
    Run run = walk.runs[i];
    run.lane += walk.perRepeat;
    for (int k = 0; k < 3; k++) run.offset[k] += lanes.repeatStride[k] * BLOCK;
    walk.runs.push_back(run);
  }
}

// Calls `visit` with each block that an operand has a part in, and the block's first lane.
template <class Visit> void eachBlock(const Walk& walk, int k, Visit visit) {
  int64_t perBlock = BLOCK / walk.sizes[k];
  for (const Run& run : walk.runs) {
    int64_t block = (walk.operands[k].address + run.offset[k]) / BLOCK;
    for (int64_t lane = run.lane / perBlock * perBlock; lane < run.lane + run.count; lane += perBlock)
      visit(block++, lane);
  }
}

void requireNoRepeatedOverlap(const Walk& walk, int k, bool accumulates) {
  int64_t first = walk.operands[0].address / BLOCK;
  std::vector<int64_t> writer(divideUp(std::min(walk.extent(0), walk.operands[0].room), BLOCK), -1);
  auto inside = [&](int64_t block) { return block >= first && block - first < int64_t(writer.size()); };
  eachBlock(walk, 0, [&](int64_t block, int64_t lane) {
    if (inside(block) && writer[block - first] < 0) writer[block - first] = lane;
  });
  eachBlock(walk, k, [&](int64_t block, int64_t lane) {
    if (!inside(block) || writer[block - first] < 0) return;
    int64_t wrote = writer[block - first];
    if (wrote / walk.perRepeat > lane / walk.perRepeat || (wrote == lane && walk.sizes[0] <= walk.sizes[k])) return;
    if (accumulates && (lane - wrote) % walk.perRepeat == 0) return;
    fail("overlap", "a source reads UB at %#lx, which another lane or an earlier repeat writes", block * BLOCK);
  });
}

}  // namespace

Walk::Walk(const Lanes& lanes, const Local* dst, const Local* src0, const Local* src1) : lanes(lanes) {
  const Local* tensors[] = {dst, src0, src1};
  for (int k = 0; k < 3; k++) {
    if (!tensors[k]) continue;
    operands[k] = Operand(*tensors[k]);
    sizes[k] = sizeOf(tensors[k]->type);
  }
  perRepeat = REPEAT / *std::max_element(sizes, sizes + 3);
  lanes.counted ? addCountedRuns(*this) : addRepeatedRuns(*this);
}

int64_t Walk::extent(int k) const {
  int64_t end = 0;
  for (const Run& run : runs) end = std::max(end, run.offset[k] + run.count * sizes[k]);
  return end;
}

void Walk::requireNoOverlap(bool accumulates) const {
  const Operand& dst = operands[0];
  for (int k = 1; k < 3; k++) {
    if (!sizes[k]) continue;
    const Operand& src = operands[k];
    if (lanes.counted) {
      if (dst.address != src.address || sizes[0] > sizes[k]) requireDisjoint(dst, extent(0), src, extent(k));
    } else if (dst.address < src.address + extent(k) && src.address < dst.address + extent(0)) {
      bool stays = lanes.repeatStride[0] == 0 || lanes.repeatStride[2] == 0;
      requireNoRepeatedOverlap(*this, k, accumulates && k == 2 && stays);
    }
  }
}

void Walk::declareAccesses() const {
  for (int k = 0; k < 3; k++) {
    if (!sizes[k]) continue;
    // Runs that adjoin or repeat are declared together, since each declaration has a fixed cost.
    int64_t begin = runs[0].offset[k], end = begin;
    auto declare = [&] { k ? operands[k].read(begin, end - begin) : operands[k].write(begin, end - begin); };
    for (const Run& run : runs) {
      if (run.offset[k] < begin || run.offset[k] > end) {
        declare();
        begin = end = run.offset[k];
      }
      end = std::max(end, run.offset[k] + run.count * sizes[k]);
    }
    declare();
  }
}

Stream Walk::stream(int k) const {
  if (!sizes[k]) return {};
  int64_t bytes = perRepeat * sizes[k], address = operands[k].address;
  if (lanes.counted) return {address, std::min(lanes.count * sizes[k], bytes), 1, bytes};
  if (!lanes.mask.bits) bytes = lanes.mask.length * sizes[k];
  return {address, bytes, lanes.blockStride[k], lanes.repeatStride[k] * BLOCK};
}

void Walk::time(bool readsDestination) const {
  if (!machine().launch->timing) return;
  int64_t repeats = lanes.counted ? divideUp(lanes.count, perRepeat) : lanes.repeats;
  timeVector(repeats, stream(0), {stream(1), stream(2), readsDestination ? stream(0) : Stream()});
}

Spread::Spread(const void* scalar, int64_t size, int64_t count) {
  if (!scalar) return;
  if (size == 4) std::fill_n(reinterpret_cast<uint32_t*>(data), count, *static_cast<const uint32_t*>(scalar));
  else std::fill_n(reinterpret_cast<uint16_t*>(data), count, *static_cast<const uint16_t*>(scalar));
}

}  // namespace sim
