// The time model: when each pipe starts and ends its instructions, in cycles.
//
// The unified buffer has three thirds of 64 KiB, and in each, blocks of 32 bytes go round 16 banks. Three banks with
// one number are a group. In one cycle a group gives one block and takes one, and a bank does only one of the two.
#include "machine.h"

namespace sim {
namespace {

constexpr int64_t GROUPS = 16, THIRD = 64 << 10;

// The blocks that one side of an instruction touches in one repeat.
struct Banks {
  uint64_t set = 0;  // One bit for each bank.
  uint8_t uses[GROUPS] = {};

  // Gives the banks of this operand alone.
  uint64_t add(const Stream& stream, int64_t repeat) {
    uint64_t own = 0;
    for (int block = 0; block < stream.count; block++) {
      int64_t address = stream.blocks[block] + repeat * stream.step, group = address / BLOCK % GROUPS;
      uses[group]++;
      own |= uint64_t{1} << (address / THIRD % 3 * GROUPS + group);
    }
    set |= own;
    return own;
  }
  int cycles() const { return *std::max_element(uses, uses + GROUPS); }
};

int bankCycles(const Stream& dst, const std::vector<Stream>& sources, int64_t repeat) {
  Banks written, read, readNext;
  written.add(dst, repeat);
  bool canWait = false;  // A write to the very banks of a source is put off by one repeat.
  for (const Stream& source : sources) {
    canWait |= read.add(source, repeat) == written.set;
    readNext.add(source, repeat + 1);
  }
  bool collides = written.set & (canWait ? readNext : read).set;
  return std::max({read.cycles(), written.cycles(), collides ? 2 : 1});
}

double repeatCycles(const NpufuseTiming& timing, const char* call) {
  for (size_t index = 0; index < timing.rate_count; index++)
    if (!strcmp(timing.rates[index].name, call)) return timing.rates[index].cycles;
  return 1;
}

void occupy(double cycles, double latency) {
  Machine& m = machine();
  double& idle = m.core->idleFrom[m.pipe];
  idle = std::max(idle, m.known().time) + cycles;
  m.core->doneAt[m.pipe] = idle + latency;
}

}  // namespace

Stream::Stream(int64_t address, int64_t bytes, int64_t blockStride, int64_t step)
    : count(blockStride ? divideUp(bytes, BLOCK) : 1), step(step) {
  for (int block = 0; block < count; block++) blocks[block] = address + block * blockStride * BLOCK;
}

void timeVector(int64_t repeats, const Stream& dst, std::initializer_list<Stream> operands) {
  Machine& m = machine();
  NpufuseTiming* timing = m.launch->timing;
  if (!timing) return;
  // An operand that stays where it is is read once, and so is one that is given twice.
  std::vector<Stream> sources;
  for (const Stream& each : operands) {
    auto isSame = [&](const Stream& other) { return other.blocks[0] == each.blocks[0] && other.step == each.step; };
    if (each.count && each.step && std::none_of(sources.begin(), sources.end(), isSame)) sources.push_back(each);
  }
  double rate = repeatCycles(*timing, m.call), cycles = timing->instruction_cycles;
  for (int64_t repeat = 0; repeat < repeats; repeat++) {
    double needed = bankCycles(dst, sources, repeat);
    timing->conflicts += needed > rate;
    cycles += std::max(needed, rate);
  }
  timing->repeats += repeats;
  timing->vector_cycles[m.block] += cycles;
  occupy(cycles, 0);
}

void timeTransfer(int64_t rows, int64_t length) {
  if (const NpufuseTiming* timing = machine().launch->timing)
    occupy(rows * roundUp(length, BLOCK) / timing->bytes_per_cycle, timing->transfer_cycles);
}

}  // namespace sim
