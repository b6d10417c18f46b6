// Global memory: what a launch may touch, and which core and pipe touched it last.
#include "machine.h"

namespace sim {
namespace {

using Ranges = std::vector<NpufuseRange>;
using History = std::map<uint64_t, Segment>;

uint64_t endOf(const NpufuseRange& range) { return range.address + range.bytes; }

void sortAndMerge(Ranges& ranges) {
  std::sort(ranges.begin(), ranges.end(), [](const auto& a, const auto& b) { return a.address < b.address; });
  size_t kept = 0;
  for (NpufuseRange range : ranges) {
    if (!range.bytes) continue;
    if (kept && range.address <= endOf(ranges[kept - 1]))
      ranges[kept - 1].bytes = std::max(ranges[kept - 1].bytes, endOf(range) - ranges[kept - 1].address);
    else
      ranges[kept++] = range;
  }
  ranges.resize(kept);
}

Ranges::const_iterator firstEndingAfter(const Ranges& ranges, uint64_t address) {
  return std::partition_point(ranges.begin(), ranges.end(), [=](const auto& range) { return endOf(range) <= address; });
}

bool covers(const Ranges& ranges, uint64_t address, uint64_t bytes) {
  auto range = firstEndingAfter(ranges, address);
  return range != ranges.end() && range->address <= address && bytes <= endOf(*range) - address;
}

bool meets(const Ranges& ranges, uint64_t address, uint64_t bytes) {
  auto range = firstEndingAfter(ranges, address);
  return range != ranges.end() && range->address < address + bytes;
}

// Makes `address` a boundary, and returns the first segment at or after it.
History::iterator split(History& history, uint64_t address) {
  auto next = history.lower_bound(address);
  if (next == history.begin()) return next;
  Segment& before = std::prev(next)->second;
  if (before.end <= address) return next;
  next = history.emplace_hint(next, address, before);
  before.end = address;
  return next;
}

template <class Visit> void eachSegment(uint64_t address, uint64_t end, Visit visit) {
  History& history = machine().history;
  split(history, end);
  for (auto next = split(history, address); address < end; address = (next++)->second.end) {
    if (next == history.end() || next->first > address)
      next = history.emplace_hint(next, address, Segment{next == history.end() ? end : std::min(end, next->first)});
    visit(address, next->second);
  }
}

void requireOrdered(bool writing, bool otherWrote, int block, int core, int pipe, Tick tick, uint64_t address) {
  Machine& m = machine();
  if (block == m.block && (tick == m.now || tick <= m.known().finished[core][pipe])) return;
  if (block == m.block && core == m.core->index) failRace(writing, otherWrote, pipe, "global memory", address);
  fail("race", "it %s global memory at %#lx, which another core (in block %d) %s with nothing to order the two",
       writing ? "writes" : "reads", address, block, otherWrote ? "writes" : "reads");
}

void requireAfterWriter(bool writing, const Segment& segment, uint64_t address) {
  if (segment.writerBlock < 0) return;
  requireOrdered(writing, true, segment.writerBlock, segment.writerCore, segment.writerPipe, segment.written, address);
}

// Marks the bytes from `begin` to `end` that held no data at the launch.
void markUnreadable(uint64_t begin, uint64_t end, uint8_t* undefined) {
  const Ranges& readable = machine().readable;
  memset(undefined, 0xFF, end - begin);
  for (auto range = firstEndingAfter(readable, begin); range != readable.end() && range->address < end; ++range) {
    uint64_t from = std::max(begin, range->address);
    memset(undefined + (from - begin), 0, std::min(end, endOf(*range)) - from);
  }
}

}  // namespace

void openGlobalMemory(const Launch& launch) {
  Machine& m = machine();
  m.readable.assign(launch.readable, launch.readable + launch.readableCount);
  m.writable.assign(launch.writable, launch.writable + launch.writableCount);
  m.reachable = m.readable;
  m.reachable.insert(m.reachable.end(), m.writable.begin(), m.writable.end());
  for (Ranges* ranges : {&m.readable, &m.writable, &m.reachable}) sortAndMerge(*ranges);
}

void readGlobal(uint64_t address, int64_t bytes, uint8_t* data, uint8_t* undefined) {
  Machine& m = machine();
  if (!covers(m.reachable, address, bytes))
    fail("global-range", "it reads %ld bytes at %#lx, outside the launch's tensors", bytes, address);
  m.counts.bytes_read += bytes;
  memcpy(data, reinterpret_cast<const void*>(address), bytes);
  memset(undefined, 0, bytes);
  if (!meets(m.writable, address, bytes)) return;
  eachSegment(address, address + bytes, [&](uint64_t begin, Segment& segment) {
    requireAfterWriter(false, segment, begin);
    if (segment.writerBlock < 0) markUnreadable(begin, segment.end, undefined + (begin - address));
    if (segment.firstReaderBlock < 0) segment.firstReaderBlock = m.block;
    segment.read[m.core->index][m.pipe == PIPE_MTE2] = m.now;
  });
}

void writeGlobal(uint64_t address, int64_t bytes, const uint8_t* data) {
  Machine& m = machine();
  if (!covers(m.writable, address, bytes))
    fail("global-range", "it writes %ld bytes at %#lx, outside the launch's outputs", bytes, address);
  m.counts.bytes_written += bytes;
  eachSegment(address, address + bytes, [&](uint64_t begin, Segment& segment) {
    if (segment.written == m.now) fail("overlap", "its rows overlap in global memory at %#lx", begin);
    requireAfterWriter(true, segment, begin);
    for (int core = 0; core < CORES; core++)
      for (pipe_t pipe : {PIPE_S, PIPE_MTE2})
        if (Tick tick = segment.read[core][pipe == PIPE_MTE2])
          requireOrdered(true, false, segment.firstReaderBlock, core, pipe, tick, begin);
    segment = {segment.end, m.block, m.core->index, m.pipe, m.now};
  });
  memcpy(reinterpret_cast<void*>(address), data, bytes);
}

void getGlobalValue(void* value, uint64_t address, size_t bytes) {
  issue("GetValue", PIPE_S);
  Machine& m = machine();
  m.counts.scalar_accesses++;
  if (address % bytes) fail("alignment", "%#lx is not a multiple of the element size", address);
  uint8_t undefined[8];
  readGlobal(address, bytes, static_cast<uint8_t*>(value), undefined);
  if (anySet(undefined, bytes)) fail("undefined", "global memory at %#lx is uninitialised", address);
  if (!meets(m.writable, address, bytes)) return;
  eachSegment(address, address + bytes, [](uint64_t begin, const Segment& segment) {
    if (segment.writerBlock >= 0)
      fail("cache", "this launch stored to %#lx, and the scalar unit's cache does not see stores", begin);
  });
}

}  // namespace sim
