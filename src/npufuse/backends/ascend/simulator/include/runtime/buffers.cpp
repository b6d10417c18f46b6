// The on-chip memories: their buffers and queues, and the checks on every access to them.
#include "machine.h"

namespace sim {
namespace {

struct SpaceFacts {
  const char* name;
  int64_t capacity, alignment;
};

// Select keeps the top 8 KiB of the unified buffer for itself, and the vendor's runtime the top 128 bytes of L1.
constexpr SpaceFacts SPACE_FACTS[] = {
    {"UB", 184 << 10, 32}, {"L1", (512 << 10) - 128, 32}, {"L0A", 64 << 10, 512},
    {"L0B", 64 << 10, 512}, {"L0C", 128 << 10, 64},
};
constexpr size_t MAX_BUFFERS = 64;

struct PositionFacts {
  Space space;
  HardEvent filled, emptied;
};

PositionFacts factsOf(TPosition position) {
  switch (position) {
    case TPosition::VECOUT: return {UB, HardEvent::V_MTE3, HardEvent::MTE3_V};
    case TPosition::A1:
    case TPosition::B1: return {L1, HardEvent::MTE2_MTE1, HardEvent::MTE1_MTE2};
    case TPosition::A2: return {L0A, HardEvent::MTE1_M, HardEvent::M_MTE1};
    case TPosition::B2: return {L0B, HardEvent::MTE1_M, HardEvent::M_MTE1};
    case TPosition::CO1: return {L0C, HardEvent::M_FIX, HardEvent::FIX_M};
    default: return {UB, HardEvent::MTE2_V, HardEvent::V_MTE2};
  }
}

void forget(Core& core, const Buffer& buffer) {
  memset(&core.memories[buffer.space].undefined[buffer.begin], 0xFF, buffer.end - buffer.begin);
}

void addBuffer(Core& core, Space space, int64_t bytes, Buffer::State state) {
  const SpaceFacts& facts = SPACE_FACTS[space];
  if (onCube() == (space == UB)) fail("core", "this kind of core has no %s", facts.name);
  if (core.buffers.size() == MAX_BUFFERS) fail("buffer-count", "a TPipe holds at most 64 buffers");
  requireField("the length", bytes, 1, UINT32_MAX);
  Memory& memory = core.memories[space];
  int64_t end = memory.used + roundUp(bytes, BLOCK);
  if (end > facts.capacity) fail("capacity", "%s would hold %ld bytes, and has %ld", facts.name, end, facts.capacity);
  if (memory.data.empty()) {
    memory.data.resize(facts.capacity);
    memory.undefined.resize(facts.capacity);
    for (int pipe = 0; pipe < PIPES; pipe++) {
      memory.written[pipe].resize(facts.capacity / BLOCK);
      memory.read[pipe].resize(facts.capacity / BLOCK);
    }
  }
  core.buffers.push_back({space, memory.used, end, state});
  memory.used = end;
  uint64_t& peak = machine().counts.peak_ub_bytes;
  if (space == UB) peak = std::max<uint64_t>(peak, end);
}

void requireFresh(int handle) {
  if (handle >= 0) fail("queue", "this buffer or queue is already initialised");
}

void requireInitialised(int handle) {
  if (handle < 0) fail("queue", "InitBuffer was never called for it");
}

Queue& queueOf(Core& core, int handle) {
  requireInitialised(handle);
  return core.queues[handle];
}

void lend(Local& tensor, const Core& core, int index) {
  const Buffer& buffer = core.buffers[index];
  tensor = {tensor.type, index, buffer.lease, buffer.begin, buffer.end};
}

Buffer& bufferOf(const Local& tensor) {
  if (tensor.buffer < 0) fail("queue", "the tensor has no buffer");
  Buffer& buffer = machine().core->buffers[tensor.buffer];
  if (buffer.state == Buffer::Free || buffer.lease != tensor.lease) fail("queue", "the tensor was freed");
  return buffer;
}

// Passes a tensor that the kernel holds to the pipe on the other side of its queue.
void handOver(const Local& tensor, const Queue& queue, HardEvent event, Buffer::State state) {
  Buffer& buffer = bufferOf(tensor);
  if (tensor.buffer < queue.first || tensor.buffer >= queue.first + queue.count)
    fail("queue", "the tensor does not belong to this queue");
  if (buffer.state != Buffer::Held) fail("queue", "the tensor is still in the queue");
  buffer.state = state;
  buffer.event = takeEvent(event);
  raiseFlag(event, buffer.event);
}

void takeOver(Buffer& buffer, HardEvent event) {
  if (buffer.event >= 0) {
    awaitFlag(event, buffer.event);
    returnEvent(event, buffer.event);
  }
  buffer.event = -1;
  buffer.state = Buffer::Held;
}

// The first block that was touched after `finished` by an instruction other than this one, or -1.
int64_t unfinished(const std::vector<Tick>& ticks, int64_t first, int64_t last, Tick finished, Tick now) {
  auto racing = [=](Tick tick) { return (tick > finished) & (tick != now); };
  unsigned any = 0;
  for (int64_t block = first; block < last; block++) any |= racing(ticks[block]);
  return any ? std::find_if(&ticks[first], ticks.data() + last, racing) - ticks.data() : -1;
}

}  // namespace

void openPipe(void* pipe) {
  Core& core = enter("TPipe");
  if (core.pipeObject) fail("queue", "a kernel has only one TPipe");
  core.pipeObject = pipe;
  if (onCube()) reserveCubeFlags();
}

void* currentPipe() {
  Core& core = enter("GetTPipePtr");
  if (!core.pipeObject) fail("queue", "the kernel has no TPipe");
  return core.pipeObject;
}

void initBuffer(int& handle, TPosition position, int64_t bytes) {
  Core& core = enter("InitBuffer");
  requireFresh(handle);
  handle = core.buffers.size();
  addBuffer(core, factsOf(position).space, bytes, Buffer::Plain);
  forget(core, core.buffers.back());
}

void initQueue(int& handle, TPosition position, int depth, int64_t buffers, int64_t bytes) {
  Core& core = enter("InitBuffer");
  requireFresh(handle);
  requireField("the number of buffers", buffers, 1, 255);
  PositionFacts facts = factsOf(position);
  int64_t sharing = buffers;
  for (const Queue& queue : core.queues) sharing += queue.filled == facts.filled ? queue.count : 0;
  if (sharing > EVENT_IDS) fail("buffer-count", "%ld queue buffers would share the 8 flags of one position", sharing);
  handle = core.queues.size();
  core.queues.push_back({facts.filled, facts.emptied, int(core.buffers.size()), int(buffers), depth, 0, {}});
  while (buffers--) addBuffer(core, facts.space, bytes, Buffer::Free);
}

void getTensor(Local& tensor, int handle) {
  Core& core = enter("Get");
  requireInitialised(handle);
  lend(tensor, core, handle);
}

void getTensor(Local& tensor, int handle, int64_t bytes, int64_t offset) {
  getTensor(tensor, handle);
  if (offset % BLOCK) fail("alignment", "the offset %ld is not a multiple of 32 bytes", offset);
  if (offset + bytes > tensor.end - tensor.address)
    fail("local-range", "it asks for bytes up to %ld of a buffer of %ld", offset + bytes, tensor.end - tensor.address);
  tensor.address += offset;
  tensor.end = tensor.address + roundUp(bytes, BLOCK);
}

void allocTensor(Local& tensor, int handle) {
  Core& core = enter("AllocTensor");
  Queue& queue = queueOf(core, handle);
  for (int tried = 0; tried < queue.count; tried++) {
    int index = queue.first + queue.next;
    queue.next = (queue.next + 1) % queue.count;
    Buffer& buffer = core.buffers[index];
    if (buffer.state != Buffer::Free) continue;
    takeOver(buffer, queue.emptied);
    buffer.lease++;
    forget(core, buffer);
    return lend(tensor, core, index);
  }
  fail("queue", "all %d buffers of the queue are in use, so the core hangs", queue.count);
}

void enqueue(const Local& tensor, int handle) {
  Queue& queue = queueOf(enter("EnQue"), handle);
  if (int(queue.waiting.size()) == queue.depth) fail("queue", "the queue is full at its depth of %d", queue.depth);
  handOver(tensor, queue, queue.filled, Buffer::Queued);
  queue.waiting.push_back(tensor.buffer);
}

void dequeue(Local& tensor, int handle) {
  Core& core = enter("DeQue");
  Queue& queue = queueOf(core, handle);
  if (queue.waiting.empty()) fail("queue", "the queue is empty");
  int index = queue.waiting.front();
  queue.waiting.erase(queue.waiting.begin());
  takeOver(core.buffers[index], queue.filled);
  lend(tensor, core, index);
}

void freeTensor(const Local& tensor, int handle) {
  Queue& queue = queueOf(enter("FreeTensor"), handle);
  handOver(tensor, queue, queue.emptied, Buffer::Free);
}

void closeQueues() {
  Core& core = *machine().core;
  for (const Queue& queue : core.queues) {
    for (int index = queue.first; index < queue.first + queue.count; index++) {
      if (core.buffers[index].state != Buffer::Free) fail("queue", "a tensor was never freed");
      takeOver(core.buffers[index], queue.emptied);
    }
  }
}

Space spaceOf(const Local& tensor) { return bufferOf(tensor).space; }

Operand::Operand(const Local& tensor, Space space, int64_t alignment)
    : address(tensor.address), room(tensor.end - tensor.address), space(space) {
  const char* name = SPACE_FACTS[space].name;
  if (spaceOf(tensor) != space)
    fail("position", "an operand is in %s, not %s", SPACE_FACTS[spaceOf(tensor)].name, name);
  if (space != UB) alignment = std::max(alignment, SPACE_FACTS[space].alignment);
  if (address % alignment)
    fail("alignment", "an operand starts at %#lx in %s, not at a multiple of %ld bytes", address, name, alignment);
  if (room <= 0) fail("local-range", "an operand starts %ld bytes past the end of its buffer in %s", -room, name);
  Memory& memory = machine().core->memories[space];
  data = &memory.data[address];
  undefined = &memory.undefined[address];
}

void Operand::touch(int64_t offset, int64_t bytes, bool writing) const {
  const char* name = SPACE_FACTS[space].name;
  if (offset < 0 || offset + bytes > room)
    fail("local-range", "it %s bytes %ld to %ld of a tensor with %ld, at %#lx in %s", writing ? "writes" : "reads",
         offset, offset + bytes, room, address, name);
  Machine& m = machine();
  Memory& memory = m.core->memories[space];
  int64_t first = (address + offset) / BLOCK, last = divideUp(address + offset + bytes, BLOCK);
  const Tick* finished = m.known().finished[m.core->index];
  for (int pipe = 0; pipe < PIPES; pipe++) {
    Tick issued = m.core->issued[pipe];
    if (issued <= finished[pipe] || (issued == m.now && finished[pipe] + 1 == m.now)) continue;
    if (int64_t block = unfinished(memory.written[pipe], first, last, finished[pipe], m.now); block >= 0)
      failRace(writing, true, pipe, name, block * BLOCK);
    if (!writing) continue;
    if (int64_t block = unfinished(memory.read[pipe], first, last, finished[pipe], m.now); block >= 0)
      failRace(writing, false, pipe, name, block * BLOCK);
  }
  std::fill_n((writing ? memory.written : memory.read)[m.pipe].data() + first, last - first, m.now);
}

bool anySet(const uint8_t* bytes, int64_t count) {
  uint8_t any = 0;
  for (int64_t i = 0; i < count; i++) any |= bytes[i];
  return any;
}

void Operand::requireDefined(int64_t offset, int64_t bytes) const {
  if (!anySet(undefined + offset, bytes)) return;
  while (!undefined[offset]) offset++;
  fail("undefined", "byte %ld of the tensor at %#lx in %s is uninitialised, or was computed from such a value", offset,
       address, SPACE_FACTS[space].name);
}

void requireDisjoint(const Operand& dst, int64_t dstBytes, const Operand& src, int64_t srcBytes) {
  if (dst.address < src.address + srcBytes && src.address < dst.address + dstBytes)
    fail("overlap", "the operands at %#lx and %#lx overlap", dst.address, src.address);
}

}  // namespace sim
