// The state of the simulated chip.
//
// Instructions run at once and in program order, so values never show a race. Races are found by vector clocks: every
// instruction takes a tick, memory remembers the ticks that last read and wrote it, and each pipe knows the latest tick
// of every pipe that is certain to have finished. Barriers and flags pass that knowledge on.
#pragma once

#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <vector>

#include "../sim/calls.h"

#pragma GCC visibility push(hidden)

namespace sim {

constexpr int PIPES = PIPE_ALL;
constexpr int CORES = 3;  // A block of a mixed kernel: two vector cores, then the cube core.
constexpr int CUBE = 2;
constexpr int64_t BLOCK = 32, REPEAT = 256;  // Bytes.
constexpr int EVENT_IDS = 8, CROSS_CORE_IDS = 16;

constexpr const char* PIPE_NAMES[] = {"S", "V", "MTE2", "MTE3", "MTE1", "M", "FIX"};

constexpr int64_t divideUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t roundUp(int64_t value, int64_t unit) { return divideUp(value, unit) * unit; }

using Tick = uint32_t;

// The latest finished tick of each pipe of each core.
struct Clock {
  Tick finished[CORES][PIPES];
  double time;  // The cycle by which all those have finished, in the time model.

  void join(const Clock& other) {
    time = std::max(time, other.time);
    for (int core = 0; core < CORES; core++)
      for (int pipe = 0; pipe < PIPES; pipe++)
        finished[core][pipe] = std::max(finished[core][pipe], other.finished[core][pipe]);
  }
};

enum Space { UB, L1, L0A, L0B, L0C, SPACES };

struct Memory {
  std::vector<uint8_t> data;
  std::vector<uint8_t> undefined;                // One bit for each bit of data.
  std::vector<Tick> written[PIPES], read[PIPES];  // One tick for each 32-byte block.
  int64_t used = 0;
};

struct Buffer {
  enum State { Plain, Free, Held, Queued };
  Space space;
  int64_t begin, end;
  State state;
  uint32_t lease = 0;
  int event = -1;  // The id of the flag that EnQue or FreeTensor set.
};

struct Queue {
  HardEvent filled, emptied;
  int first, count, depth, next = 0;
  std::vector<int> waiting;
};

struct Event {
  unsigned allocated, set;  // One bit for each id.
  Clock clocks[EVENT_IDS];
};

struct Core {
  int index;
  Memory memories[SPACES];
  std::vector<Buffer> buffers;
  std::vector<Queue> queues;
  void* pipeObject;
  Clock known[PIPES];
  Tick issued[PIPES];
  double idleFrom[PIPES], doneAt[PIPES];  // The cycle at which a pipe can go on, and that of its latest result.
  Event events[PIPES][PIPES];
  std::vector<Clock> signals[CORES][CROSS_CORE_IDS];  // Cross-core flags not yet waited for, by sender.

  ucontext_t context;
  std::vector<char> stack;
  bool done;
};

// A run of global memory whose bytes all have the same history in this launch.
struct Segment {
  uint64_t end;
  int writerBlock = -1, writerCore = 0, writerPipe = 0;
  Tick written = 0;
  int firstReaderBlock = -1;
  Tick read[CORES][2] = {};  // By the scalar unit, and by MTE2.
};

struct Machine {
  Core cores[CORES];
  Core* core;
  Tick now = 0;  // Runs on from launch to launch, which saves clearing the ticks in every memory.
  pipe_t pipe;
  const char* call;

  void (*kernel)(const char*);
  const Launch* launch;
  bool mixed, failed;
  int block;
  ucontext_t scheduler;
  NpufuseCounts counts;

  std::vector<NpufuseRange> readable, writable, reachable;  // Sorted and merged.
  std::map<uint64_t, Segment> history;

  Clock& known() { return core->known[pipe]; }
};

Machine& machine();

// Ends the launch.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fail(const char* rule, const char* format, ...);
void requireField(const char* name, int64_t value, int64_t low, int64_t high);

// Names the call for error messages.
Core& enter(const char* call);
// Starts an instruction on a pipe.
void issue(const char* call, pipe_t pipe);
// Lets the other cores of a mixed block run.
void suspend();

void resetSynchronisation(Core& core);
void reserveCubeFlags();
void requireFlagsMatched();
void requireCrossCoreFlagsMatched();
void closeQueues();
int takeEvent(HardEvent event);
void raiseFlag(HardEvent event, int id);
void awaitFlag(HardEvent event, int id);
void returnEvent(HardEvent event, int id);
[[noreturn]] void failRace(bool writing, bool otherWrote, int otherPipe, const char* memory, uint64_t address);

// A checked tensor. Offsets are in bytes from its start. An instruction declares all its writes before any of its
// reads, because a read replaces the tick that the check of a write needs.
class Operand {
 public:
  Operand() = default;
  Operand(const Local& tensor, Space space = UB, int64_t alignment = BLOCK);

  void read(int64_t offset, int64_t bytes) const { touch(offset, bytes, false); }
  void write(int64_t offset, int64_t bytes) const { touch(offset, bytes, true); }
  void requireDefined(int64_t offset, int64_t bytes) const;

  uint8_t *data = nullptr, *undefined = nullptr;
  int64_t address = 0, room = 0;

 private:
  void touch(int64_t offset, int64_t bytes, bool writing) const;
  Space space = UB;
};

Space spaceOf(const Local& tensor);
bool anySet(const uint8_t* bytes, int64_t count);
void requireDisjoint(const Operand& dst, int64_t dstBytes, const Operand& src, int64_t srcBytes);

// The blocks that an operand has in the first repeat, and the bytes by which they move on. Without any, it is absent.
struct Stream {
  Stream() = default;
  Stream(int64_t address, int64_t bytes = REPEAT, int64_t blockStride = 1, int64_t step = REPEAT);

  int count = 0;
  int64_t step = 0, blocks[16];
};

// Each charges the instruction that was issued last to its pipe, if the launch is timed.
void timeVector(int64_t repeats, const Stream& dst = {}, std::initializer_list<Stream> sources = {});
void timeTransfer(int64_t rows, int64_t length);

void openGlobalMemory(const Launch& launch);
void readGlobal(uint64_t address, int64_t bytes, uint8_t* data, uint8_t* undefined);
void writeGlobal(uint64_t address, int64_t bytes, const uint8_t* data);

}  // namespace sim

#pragma GCC visibility pop
